/*
 * qemu-cp copy
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bitops.h"
#include "guest.h"
#include "output.h"
#include "qemu-cp.h"

/*
 * Write all of @disk to its map, including what its backing image has.
 * @dest_prev is the standalone copy of @previous.  If that had the same backing
 * image, only the changes since then are written.
 */
static bool write_whole_disk(CpWriter *writer, const char *prefix,
                             const Disk *disk, const Guest *previous,
                             const CpManifest *dest_prev, Error **errp)
{
    g_autofree char *name = g_strconcat(prefix, CP_DISK_PREFIX, disk->name,
                                        NULL);
    CpMapRoot from = { disk->root.size, CP_REF_ZERO }, onto = from;
    CpCopyTarget target = { writer, .progress = show_progress,
                            .doing = "Taking in a backing image",
                            .blocks = disk->root.size / CP_BLOCK_SIZE };

    if (previous->machine) {
        const CpMapRoot *flat = cp_manifest_map(dest_prev, name, NULL);
        Disk old = disk_of(previous, disk->name);

        if (flat && flat->size == onto.size && old.root.size == from.size &&
            disk_same_backing(&old, disk)) {
            from = old.root;
            onto = *flat;
            target.progress = NULL;
        }
    }
    target.map = cp_writer_map(writer, name, onto);
    return disk_read_changes(disk, from, cp_copy_change, &target, errp);
}

static int write_map(CpCopy *copy, CpWriter *writer, const char *full_name,
                     const CpManifest *manifest, const CpManifest *source_prev,
                     const CpManifest *dest_prev, Error **errp)
{
    /* In a group's checkpoint, a map's name starts with its member's prefix. */
    const char *name = cp_member_map_name(full_name);
    g_autofree char *prefix = g_strndup(full_name, name - full_name);
    g_autofree char *member = *prefix ? g_path_get_basename(prefix) : NULL;
    g_autoptr(CpManifest) vm = cp_member_view(manifest, member, errp);
    g_autoptr(CpManifest) vm_prev = source_prev
        ? cp_member_view(source_prev, member, NULL) : NULL;
    g_auto(Guest) guest = { copy->source, vm };
    g_auto(Guest) previous = { copy->source, vm_prev };
    bool is_disk = g_str_has_prefix(name, CP_DISK_PREFIX);
    int written = 0;

    if (!vm) {
        return -1;
    }
    if (!is_disk && !g_str_equal(name, CP_MACHINE_MAP)) {
        return 0;
    }
    if (!guest_describe(&guest, errp)) {
        return -1;
    }
    /* Without the previous checkpoint, the copy only takes longer. */
    if (vm_prev && !guest_describe(&previous, NULL)) {
        guest_clear(&previous);
    }

    /* A read-only medium has no map; it is written before the description. */
    for (CpDriveList *l = guest.machine->drives; l; l = l->next) {
        const CpDrive *drive = l->value;
        Disk disk = disk_of(&guest, drive->name);
        bool its_turn = is_disk
            ? g_str_equal(drive->name, name + strlen(CP_DISK_PREFIX))
            : !cp_drive_map(vm, drive);

        if (drive->backing && its_turn) {
            if (!write_whole_disk(writer, prefix, &disk, &previous, dest_prev,
                                  errp)) {
                return -1;
            }
            written = is_disk;
        }
    }
    return written;
}

static GArray *choose_ids(Call *call, Error **errp)
{
    g_autoptr(GArray) list = cp_store_list(call->store, errp);
    g_autofree unsigned long *chosen = list ? select_many(call, list, errp)
                                            : NULL;
    GArray *ids = chosen ? g_array_new(false, false, sizeof(int64_t)) : NULL;

    for (unsigned i = 0; ids && i < list->len; i++) {
        if (!call->lists->len || test_bit(i, chosen)) {
            g_array_append_val(ids, g_array_index(list, CpListed, i).id);
        }
    }
    return ids;
}

static void report(Call *call, const CpCopy *copy)
{
    g_autofree char *copied = format_count(copy->copied, "checkpoint");
    g_autofree char *size = format_size(copy->stored_bytes);
    g_autoptr(GArray) overlays = cp_kept_overlays(call->store);
    g_autofree char *left = format_count(overlays->len, "overlay");

    if (call->json) {
        json_writer_start_object(call->json, NULL);
        json_writer_uint64(call->json, "copied", copy->copied);
        json_writer_uint64(call->json, "skipped", copy->skipped);
        json_writer_uint64(call->json, "stored-bytes", copy->stored_bytes);
        json_writer_uint64(call->json, "overlays-left", overlays->len);
        json_writer_end_object(call->json);
    } else if (copy->skipped) {
        say("Copied %s in %s; %s had %" PRIu64 " already", copied, size,
            call->args[0], copy->skipped);
    } else {
        say("Copied %s in %s", copied, size);
    }
    if (overlays->len) {
        complain("The copy lacks the writes in the source's %s; see qemu-cp "
                 "list, and export --overlay", left);
    }
}

CpStore *open_output_store(Call *call, const char *path, Error **errp)
{
    g_autoptr(CpStore) plain = call->output_key && cp_store_exists(path)
                               ? cp_store_open(path, NULL, NULL) : NULL;

    if (plain) {
        error_setg(errp, "Store '%s' is not encrypted; copy to a new one, or "
                   "add --plain", cp_store_path(plain));
        return NULL;
    }
    return cp_store_create(path, call->output_key, errp);
}

bool cmd_copy(Call *call, Error **errp)
{
    g_autoptr(GArray) ids = choose_ids(call, errp);
    g_autoptr(CpStore) dest = ids ? open_output_store(call, call->args[0], errp)
                                  : NULL;
    CpCopy copy = {
        .source = call->store,
        .dest = dest,
        .whole_store = !call->lists->len,
        .progress = show_progress,
        .write_map = call->standalone ? write_map : NULL,
    };

    if (!dest || !cp_store_copy(&copy, (int64_t *)ids->data, ids->len, errp)) {
        return false;
    }
    report(call, &copy);
    return true;
}
