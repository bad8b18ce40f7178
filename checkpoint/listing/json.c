/*
 * The checkpoints as JSON
 *
 * QMP's answer is read from this, so CpListEntry has to have every member.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/util/text.h"
#include "qapi/error.h"
#include "listing.h"

static void json_members(JSONWriter *json, const CpGroup *group)
{
    json_writer_start_array(json, "members");
    for (CpMemberList *l = group->members; l; l = l->next) {
        json_writer_start_object(json, NULL);
        json_writer_str(json, "name", l->value->name);
        json_writer_int64(json, "time-us", l->value->time_us);
        json_writer_int64(json, "guest-ns", l->value->guest_ns);
        json_writer_int64(json, "pause-us", l->value->pause_us);
        json_writer_int64(json, "dirty-pages", l->value->dirty_pages);
        json_writer_int64(json, "dirty-blocks", l->value->dirty_blocks);
        json_writer_int64(json, "stored-bytes", l->value->stored_bytes);
        json_writer_end_object(json);
    }
    json_writer_end_array(json);
}

static void json_checkpoint(JSONWriter *json, CpListing *listing,
                            const CpManifest *manifest, const CpListed *listed)
{
    g_autoptr(CpGroup) group = cp_group_read(listing->store, manifest, NULL);
    g_autofree char *time = format_iso_time(manifest->time_us);
    CpGuestState state = cp_guest_state(listing, manifest);

    json_writer_int64(json, "id", manifest->id);
    if (manifest->parent != CP_NO_ID) {
        json_writer_int64(json, "parent", manifest->parent);
    }
    if (manifest->label) {
        json_writer_str(json, listed->labelled ? "label" : "former-label",
                        manifest->label);
    }
    json_writer_uint64(json, "pause-us", manifest->pause_us);
    json_writer_uint64(json, "dirty-pages", manifest->dirty_pages);
    json_writer_uint64(json, "dirty-blocks", manifest->dirty_blocks);
    json_writer_uint64(json, "stored-bytes", manifest->stored_bytes);
    json_writer_uint64(json, "write-us", manifest->write_us);
    json_writer_str(json, "time", time);
    json_writer_int64(json, "time-us", manifest->time_us);
    json_writer_int64(json, "guest-ns", manifest->guest_ns);
    if (manifest->instructions) {
        json_writer_uint64(json, "instructions", manifest->instructions);
    }
    json_writer_bool(json, "exact",
                     cp_manifest_map(manifest, CP_REPLAY_MAP, NULL));
    if (cp_manifest_map(manifest, CP_NATIVE_MAP, NULL)) {
        json_writer_bool(json, "native", true);
    }
    if (listed->ancestor != CP_NO_ID) {
        json_writer_int64(json, "ancestor", listed->ancestor);
    }
    json_writer_bool(json, "standalone", manifest->standalone);
    if (state.powered_off) {
        json_writer_bool(json, "powered-off", true);
    }
    if (state.crash) {
        json_writer_str(json, "crash", state.crash);
    }
    if (group) {
        json_members(json, group);
    }
}

void cp_json_checkpoint(JSONWriter *json, CpStore *store,
                        const CpManifest *manifest, const CpListed *listed)
{
    CpListing alone = { .store = store };

    json_checkpoint(json, &alone, manifest, listed);
    g_clear_pointer(&alone.states, g_hash_table_unref);
}

void cp_json_overlay(JSONWriter *json, const CpListing *listing,
                     const CpKeptOverlay *overlay)
{
    g_autofree char *time = format_iso_time(overlay->time_us);

    json_writer_start_object(json, NULL);
    json_writer_str(json, "file", overlay->path);
    json_writer_int64(json, "checkpoint", overlay->id);
    json_writer_bool(json, "pruned",
                     !cp_listed_find(listing->list, overlay->id));
    json_writer_str(json, "time", time);
    json_writer_uint64(json, "disk-bytes", overlay->bytes);
    json_writer_bool(json, "in-use", overlay->in_use);
    json_writer_end_object(json);
}

static void json_overlays_on(JSONWriter *json, const CpListing *listing,
                             int64_t id)
{
    bool any = false;

    FOR_EACH_ELEMENT(const CpKeptOverlay, overlay, listing->overlays) {
        if (overlay->id != id) {
            continue;
        }
        if (!any) {
            json_writer_start_array(json, "overlays");
        }
        any = true;
        cp_json_overlay(json, listing, overlay);
    }
    if (any) {
        json_writer_end_array(json);
    }
}

bool cp_json_listed(JSONWriter *json, CpListing *listing,
                    const CpListed *listed)
{
    g_autoptr(Error) err = NULL;
    g_autoptr(CpManifest) manifest =
        cp_store_get_unless_pruned(listing->store, listed, &err);

    if (!manifest && !err) {
        return false;
    }
    json_writer_start_object(json, NULL);
    if (manifest) {
        json_checkpoint(json, listing, manifest, listed);
    } else {
        json_writer_int64(json, "id", listed->id);
        json_writer_str(json, "damaged", error_get_pretty(err));
    }
    json_overlays_on(json, listing, listed->id);
    json_writer_end_object(json);
    return true;
}
