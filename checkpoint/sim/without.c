/*
 * The address spaces that a run leaves out
 *
 * A child of fork() can have the id of a relative that has ended, so a space is
 * left out only from a certain time.  To learn that time, a run watches the
 * entry of the page tables that is part of the id.  Linux clears it when a
 * process ends, and switches tasks before the next one can set it again.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/util/array.h"
#include "qemu/timer.h"
#include "internal.h"

typedef struct Watch {
    const char *id;
    uint64_t anchor;
    uint64_t entry; /* what was there at the last look */
    int64_t changed_ns; /* or -1 */
} Watch;

struct CpWithout {
    GHashTable *spaces; /* a CpSpaceSince by its id */
    GArray *watches;
};

CpWithout *cp_without_new(const CpSpaceSinceList *list)
{
    CpWithout *without = g_new(CpWithout, 1);

    without->spaces = g_hash_table_new(g_str_hash, g_str_equal);
    without->watches = g_array_new(false, false, sizeof(Watch));
    for (; list; list = list->next) {
        Watch watch = { .id = list->value->id, .changed_ns = -1 };

        g_hash_table_insert(without->spaces, list->value->id, list->value);
        if (!list->value->has_since_ns &&
            cp_process_anchor(watch.id, &watch.anchor)) {
            watch.entry = cp_anchor_read(watch.anchor);
            g_array_append_val(without->watches, watch);
        }
    }
    return without;
}

void cp_without_free(CpWithout *without)
{
    g_hash_table_unref(without->spaces);
    g_array_unref(without->watches);
    g_free(without);
}

bool cp_without_has(const CpWithout *without, const char *id)
{
    const CpSpaceSince *space = g_hash_table_lookup(without->spaces, id);

    return space && qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) >= space->since_ns;
}

void cp_without_watch(CpWithout *without)
{
    FOR_EACH_ELEMENT(Watch, watch, without->watches) {
        uint64_t entry = cp_anchor_read(watch->anchor);

        if (entry != watch->entry) {
            watch->entry = entry;
            watch->changed_ns = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL);
        }
    }
}

CpSpaceSinceList *cp_without_renewed(CpWithout *without)
{
    CpSpaceSinceList *renewed = NULL;

    cp_without_watch(without);
    FOR_EACH_ELEMENT(Watch, watch, without->watches) {
        if (watch->changed_ns >= 0) {
            CpSpaceSince *space = g_new0(CpSpaceSince, 1);

            space->id = g_strdup(watch->id);
            space->has_since_ns = true;
            space->since_ns = watch->changed_ns;
            QAPI_LIST_PREPEND(renewed, space);
        }
    }
    return renewed;
}
