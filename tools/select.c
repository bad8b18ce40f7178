/*
 * From a CHECKPOINT or a LIST on the command line to checkpoints
 *
 * A prune drops what its list leaves out, so an item that means no checkpoint
 * is an error and is never skipped.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bitmap.h"
#include "qemu-cp.h"

static bool parse_range(const char *text, int64_t *first, int64_t *last)
{
    g_auto(GStrv) ends = g_strsplit(text, "-", 0);

    return g_strv_length(ends) == 2 &&
           cp_parse_id(g_strstrip(ends[0]), first) &&
           cp_parse_id(g_strstrip(ends[1]), last);
}

CpManifest *select_one(Call *call, const char *name, Error **errp)
{
    g_autoptr(CpManifest) whole = cp_find_named(call->store, name, errp);

    return whole ? cp_member_view(whole, call->member, errp) : NULL;
}

/* Where the first id from @id on is in @list, or its length. */
static unsigned position_of(GArray *list, int64_t id)
{
    unsigned low = 0, high = list->len;

    while (low < high) {
        unsigned middle = low + (high - low) / 2;

        if (g_array_index(list, CpListed, middle).id < id) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

/* False if there is no checkpoint from @first to @last. */
static bool choose(GArray *list, int64_t first, int64_t last,
                   unsigned long *chosen)
{
    unsigned start = position_of(list, first);
    unsigned end = position_of(list, MIN(last, CP_ID_LIMIT) + 1);

    if (start < end) {
        bitmap_set(chosen, start, end - start);
    }
    return start < end;
}

static bool choose_range(CpStore *store, GArray *list, const char *item,
                         int64_t first, int64_t last, unsigned long *chosen,
                         Error **errp)
{
    g_autoptr(CpManifest) labelled = cp_store_find(store, item, NULL);

    if (labelled) {
        wrong_call("'%s' is both a range and the label of checkpoint %" PRId64
                   "; give that id, or the range as '0%s'", item, labelled->id,
                   item);
    }
    if (first > last) {
        wrong_call("Range '%s' runs backwards; put the lower id first", item);
    }
    if (!choose(list, first, last, chosen)) {
        error_setg(errp, "Store '%s' has no checkpoint in the range %s",
                   cp_store_path(store), item);
        return false;
    }
    return true;
}

static bool choose_item(CpStore *store, GArray *list, const char *item,
                        unsigned long *chosen, Error **errp)
{
    g_autoptr(CpManifest) manifest = NULL;
    int64_t first, last;
    bool is_id;

    if (parse_range(item, &first, &last)) {
        return choose_range(store, list, item, first, last, chosen, errp);
    }
    is_id = cp_parse_id(item, &first);
    if (is_id && choose(list, first, first, chosen)) {
        return true;
    }
    manifest = cp_find_named(store, item, errp);
    if (!manifest && !is_id && !item[strspn(item, G_CSET_DIGITS " -.:;")]) {
        wrong_call("'%s' is no id, range or label; write a list as 3-10 or "
                   "0,5", item);
    }
    if (manifest && !choose(list, manifest->id, manifest->id, chosen)) {
        error_setg(errp, "Checkpoint %" PRId64 " was still being written; try "
                   "again", manifest->id);
        return false;
    }
    return manifest;
}

unsigned long *select_many(Call *call, GArray *list, Error **errp)
{
    /* bitmap_new() takes no size of zero. */
    g_autofree unsigned long *chosen = bitmap_new(list->len + 1);

    FOR_EACH_POINTER(const char, text, call->lists) {
        g_auto(GStrv) items = g_strsplit(text, ",", 0);
        char **item = items;

        do {
            if (!*item || !*g_strstrip(*item)) {
                wrong_call("List '%s' has an empty item; write it as 3-10 or "
                           "0,5", text);
            }
            if (!choose_item(call->store, list, *item, chosen, errp)) {
                return NULL;
            }
        } while (*++item);
    }
    return g_steal_pointer(&chosen);
}
