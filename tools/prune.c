/*
 * qemu-cp prune
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bitops.h"
#include "output.h"
#include "qemu-cp.h"

/* A segment with less unused space than this is not worth rewriting. */
#define SLACK_PERCENT 1

typedef struct Label {
    int64_t id;
    char text[CP_LABEL_MAX + 1]; /* empty if it cannot be read */
} Label;

typedef struct Prune {
    GArray *kept; /* ids */
    GArray *dropped;
    GPtrArray *lost_labels; /* of Label */
    int64_t before; /* bytes on disk */
    int64_t after;
    GArray *overlays;
    CpCollection collection;
} Prune;

static Label *read_label(CpStore *store, const CpListed *listed)
{
    g_autoptr(CpManifest) manifest = cp_store_get_listed(store, listed, NULL);
    Label *label = g_new0(Label, 1);

    label->id = listed->id;
    if (manifest && manifest->label) {
        g_strlcpy(label->text, manifest->label, sizeof(label->text));
    }
    return label;
}

/* Only an overlay that is in the store holds its checkpoint after a prune. */
static bool has_outside_overlay(const Prune *prune, int64_t id)
{
    FOR_EACH_ELEMENT(const CpKeptOverlay, overlay, prune->overlays) {
        if (overlay->outside && overlay->id == id) {
            return true;
        }
    }
    return false;
}

static uint64_t overlay_bytes(const Prune *prune)
{
    uint64_t bytes = 0;

    FOR_EACH_ELEMENT(const CpKeptOverlay, overlay, prune->overlays) {
        bytes += overlay->bytes;
    }
    return bytes;
}

/*
 * Add to @chosen those of @list that @call's rules keep.  A crashed guest does
 * not stand for its minute, hour or day, so those rules are applied apart.
 */
static bool apply_rules(Call *call, GArray *list, unsigned long *chosen,
                        Error **errp)
{
    ERRP_GUARD();
    const CpRules *rules = &call->rules;
    CpRules for_all = { .last = rules->last, .within_us = rules->within_us };
    CpRules for_periods = {};
    g_autoptr(CpRetention) newest = cp_retention_new(&for_all);
    g_autoptr(CpRetention) periods = NULL;
    g_autoptr(GArray) released = g_array_new(false, false, sizeof(int64_t));
    g_autofree uint8_t *keepers = g_new0(uint8_t, list->len);
    bool by_age = cp_rules_by_age(rules);
    int64_t now_us = g_get_real_time();

    memcpy(for_periods.periods, rules->periods, sizeof(rules->periods));
    periods = cp_retention_new(&for_periods);
    /* The rules get a checkpoint's place in @list for its id. */
    for (unsigned i = 0; i < list->len; i++) {
        const CpListed *listed = &g_array_index(list, CpListed, i);
        g_autoptr(CpManifest) manifest =
            by_age ? cp_store_get_unless_pruned(call->store, listed, errp)
                   : NULL;

        if (*errp) {
            error_prepend(errp, "The age of checkpoint %" PRId64 " is unknown, "
                          "so nothing was dropped; first drop it alone, by "
                          "leaving it out of --keep: ", listed->id);
            return false;
        }
        if (manifest || !by_age) {
            keepers[i]++;
            cp_retention_add(newest, i, by_age ? manifest->time_us : 0, now_us,
                             released);
        }
        if (manifest && !cp_shows_crash(call->store, manifest)) {
            keepers[i]++;
            cp_retention_add(periods, i, manifest->time_us, now_us, released);
        }
        show_progress("Choosing", i, list->len);
    }
    FOR_EACH_ELEMENT(const int64_t, i, released) {
        keepers[*i]--;
    }
    for (unsigned i = 0; i < list->len; i++) {
        if (keepers[i]) {
            set_bit(i, chosen);
        }
    }
    return true;
}

static bool plan(Call *call, Prune *prune, Error **errp)
{
    ERRP_GUARD();
    g_autoptr(GArray) list = cp_store_list(call->store, errp);
    g_autofree unsigned long *chosen = list ? select_many(call, list, errp)
                                            : NULL;

    if (!chosen || !apply_rules(call, list, chosen, errp)) {
        return false;
    }
    for (unsigned i = 0; i < list->len; i++) {
        const CpListed *listed = &g_array_index(list, CpListed, i);
        bool keep = test_bit(i, chosen) ||
                    (!call->drop_labelled && listed->labelled) ||
                    has_outside_overlay(prune, listed->id);

        /* Drop no sound checkpoint if one that is to stay is damaged. */
        if (keep) {
            cp_manifest_unref(cp_store_get_unless_pruned(call->store, listed,
                                                         errp));
        } else if (listed->labelled) {
            g_ptr_array_add(prune->lost_labels,
                            read_label(call->store, listed));
        }
        if (*errp) {
            error_prepend(errp, "Checkpoint %" PRId64 " cannot be kept, so "
                          "nothing was dropped; leave it out with --keep%s: ",
                          listed->id,
                          listed->labelled ? " and --drop-labelled" : "");
            return false;
        }
        g_array_append_val(keep ? prune->kept : prune->dropped, listed->id);
    }
    return true;
}

static bool carry_out(CpStore *store, Prune *prune, Error **errp)
{
    ERRP_GUARD();

    if (!cp_store_drop(store, (int64_t *)prune->dropped->data,
                       prune->dropped->len, errp)) {
        return false;
    }
    overlays_tidy(store);
    if (!cp_store_collect(store, &prune->collection, errp)) {
        error_prepend(errp, "The checkpoints are dropped, but still take "
                      "space: ");
        return false;
    }
    prune->after = cp_store_disk_usage(store, errp);
    return prune->after >= 0;
}

static void json_ids(JSONWriter *json, const char *name, GArray *ids)
{
    json_writer_start_array(json, name);
    FOR_EACH_ELEMENT(const int64_t, id, ids) {
        json_writer_int64(json, NULL, *id);
    }
    json_writer_end_array(json);
}

/* A writer beside us may have added more than we took away. */
static uint64_t freed_by(const Prune *prune)
{
    return MAX(prune->before - prune->after, 0);
}

static void write_json(JSONWriter *json, const Prune *prune)
{
    json_writer_start_object(json, NULL);
    json_ids(json, "kept", prune->kept);
    json_ids(json, "dropped", prune->dropped);
    json_writer_start_array(json, "dropped-labels");
    FOR_EACH_POINTER(const Label, label, prune->lost_labels) {
        json_writer_start_object(json, NULL);
        json_writer_int64(json, "id", label->id);
        if (*label->text) {
            json_writer_str(json, "label", label->text);
        }
        json_writer_end_object(json);
    }
    json_writer_end_array(json);
    json_writer_uint64(json, "freed-bytes", freed_by(prune));
    json_writer_int64(json, "disk-bytes", prune->after);
    json_writer_uint64(json, "in-use", prune->collection.pinned);
    json_writer_uint64(json, "held", prune->collection.held);
    json_writer_uint64(json, "overlays", prune->overlays->len);
    json_writer_uint64(json, "overlay-bytes", overlay_bytes(prune));
    json_writer_end_object(json);
}

/* @ids as a LIST. */
static char *format_ids(GArray *ids)
{
    const int64_t *id = (int64_t *)ids->data;
    GString *text = g_string_new(ids->len ? "" : "none");

    for (unsigned i = 0; i < ids->len; i++) {
        bool follows = i > 0 && id[i - 1] == id[i] - 1;
        bool followed = i + 1 < ids->len && id[i + 1] == id[i] + 1;

        if (!follows || !followed) {
            g_string_append_printf(text, "%s%" PRId64,
                                   follows ? "-" : i ? "," : "", id[i]);
        }
    }
    return g_string_free(text, false);
}

static void print_result(const Prune *prune, bool dry_run)
{
    g_autofree char *kept = format_ids(prune->kept);
    g_autofree char *dropped = format_ids(prune->dropped);
    g_autofree char *freed = format_size(freed_by(prune));
    g_autofree char *after = format_size(prune->after);

    say("%s: %s", dry_run ? "Would keep" : "Kept", kept);
    say("%s: %s", dry_run ? "Would drop" : "Dropped", dropped);
    FOR_EACH_POINTER(const Label, label, prune->lost_labels) {
        say("  %" PRId64 " %s the label %s", label->id, dry_run ? "has" : "had",
            *label->text ? label->text : "(damaged)");
    }
    if (!dry_run) {
        say("Freed %s; the store now takes %s", freed, after);
    }
    if (prune->collection.pinned) {
        say("%" PRIu64 " of those dropped are still in use; prune again for "
            "their space once their VMs have ended", prune->collection.pinned);
    }
    if (prune->overlays->len) {
        g_autofree char *count = format_count(prune->overlays->len, "overlay");
        g_autofree char *size = format_size(overlay_bytes(prune));

        say("Kept %s of %s, and what lies under; see qemu-cp list", count,
            size);
    }
    if (prune->collection.held) {
        say("%" PRIu64 " of those dropped lie under overlays; export or delete "
            "these, and prune again for the space", prune->collection.held);
    }
}

bool cmd_prune(Call *call, Error **errp)
{
    g_autoptr(GArray) kept = g_array_new(false, false, sizeof(int64_t));
    g_autoptr(GArray) dropped = g_array_new(false, false, sizeof(int64_t));
    g_autoptr(GPtrArray) lost_labels = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GArray) overlays = overlays_of(call);
    Prune prune = {
        .kept = kept,
        .dropped = dropped,
        .lost_labels = lost_labels,
        .overlays = overlays,
        .collection = {
            .slack_percent = SLACK_PERCENT,
            .wait = true,
            .progress = show_progress,
        },
    };

    prune.after = prune.before = cp_store_disk_usage(call->store, errp);
    if (prune.before < 0 || !plan(call, &prune, errp) ||
        (!call->dry_run && !carry_out(call->store, &prune, errp))) {
        return false;
    }
    if (call->json) {
        write_json(call->json, &prune);
    } else {
        print_result(&prune, call->dry_run);
    }
    if (prune.collection.stuck_segments) {
        complain("The disk is too full to give all the space back; free some, "
                 "and prune again");
    }
    return true;
}
