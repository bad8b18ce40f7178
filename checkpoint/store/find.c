/*
 * Finding checkpoints: by id, by label, or all of them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "internal.h"

#define FIND_ATTEMPTS 100

typedef struct Search {
    uint64_t label_hash; /* 0 for any */
    CpSlot found;
} Search;

/* Dropped ids in a row that have the same nearest ancestor that is not */
typedef struct Gap {
    int64_t first;
    int64_t last;
    int64_t ancestor;
} Gap;

typedef struct Listing {
    GArray *listed;
    GArray *gaps; /* ascending */
    GHashTable *label_owners; /* label's hash -> the newest id given it */
} Listing;

static CpListed listed_of(const CpSlot *slot)
{
    return (CpListed) {
        .id = slot->id,
        .damaged = slot->type == CP_SLOT_DAMAGED,
        .ancestor = CP_NO_ID,
        .uid = slot->uid,
        .standalone = slot->flags & CP_SLOT_STANDALONE,
        .manifest = slot->manifest,
        .stored_bytes = slot->stored_bytes,
        .write_us = slot->write_us,
    };
}

CpManifest *cp_store_get_listed(CpStore *store, const CpListed *listed,
                                Error **errp)
{
    CpManifest *manifest;

    if (listed->damaged) {
        cp_store_damaged(store, errp, "the catalog's entry for checkpoint %"
                         PRId64 " fails its checksum", listed->id);
        return NULL;
    }
    manifest = cp_manifest_read(store, listed->manifest, listed->id, errp);
    if (manifest) {
        manifest->uid = listed->uid;
        manifest->standalone = listed->standalone;
        manifest->stored_bytes = listed->stored_bytes;
        manifest->write_us = listed->write_us;
    }
    return manifest;
}

CpManifest *cp_store_get_unless_pruned(CpStore *store, const CpListed *listed,
                                       Error **errp)
{
    Error *err = NULL;
    CpManifest *manifest = cp_store_get_listed(store, listed, &err);
    CpSlot slot;

    /* In memory, a collection erases the slot as well. */
    if (!manifest && cp_catalog_get(store, listed->id, &slot, NULL) &&
        (slot.type == CP_SLOT_DROPPED ||
         (slot.type == CP_SLOT_UNUSED && store->fs->in_memory))) {
        g_clear_pointer(&err, error_free);
    }
    error_propagate(errp, err);
    return manifest;
}

/* Stops at a damaged slot too, since that may be the one that is wanted. */
static bool match_slot(void *opaque, const CpSlot *slot)
{
    Search *search = opaque;

    if (slot->type == CP_SLOT_DAMAGED ||
        (search->label_hash ? slot->label_hash == search->label_hash
                            : slot->type == CP_SLOT_COMMITTED)) {
        search->found = *slot;
    }
    return !search->found.type;
}

static void explain_absence(CpStore *store, int64_t id, const CpSlot *slot,
                            Error **errp)
{
    g_autoptr(Error) cut = NULL;
    Search newest = {};
    int64_t first, end;

    if (slot->type == CP_SLOT_DROPPED && slot->manifest == CP_NOT_COPIED) {
        error_setg(errp, "Store '%s' has no checkpoint %" PRId64 ": it has not "
                   "been copied there", store->path, id);
    } else if (slot->type == CP_SLOT_DROPPED && slot->uid &&
               !slot->stored_bytes) {
        error_setg(errp, "Store '%s' has no checkpoint %" PRId64 ": it failed",
                   store->path, id);
    } else if (slot->type == CP_SLOT_DROPPED) {
        error_setg(errp, "Store '%s' has no checkpoint %" PRId64 " any more: "
                   "it was pruned", store->path, id);
    } else if (slot->type == CP_SLOT_TAKEN) {
        error_setg(errp, "Store '%s' has no checkpoint %" PRId64 ": it failed, "
                   "or is still being written", store->path, id);
    } else if (!cp_catalog_check_length(store, &first, &end, &cut) &&
               id >= first && id < end) {
        error_propagate(errp, g_steal_pointer(&cut));
    } else if (cp_catalog_scan(store, true, match_slot, &newest, errp) < 0) {
        return;
    } else if (newest.found.type) {
        error_setg(errp, "Store '%s' has no checkpoint %" PRId64 "; its newest "
                   "is %" PRIu64, store->path, id, newest.found.id);
    } else {
        error_setg(errp, "Store '%s' has no checkpoints yet", store->path);
    }
}

/* For a caller that will go on reading from the checkpoint. */
static CpManifest *get_in_slot(CpStore *store, const CpSlot *slot, CpPin *pin,
                               Error **errp)
{
    ERRP_GUARD();
    const CpFsOps *ops = store->fs->ops;
    CpListed listed = listed_of(slot);
    CpManifest *manifest;

    if (ops->rely_on && !listed.damaged &&
        !ops->rely_on(store->fs, slot->id, slot->uid, errp)) {
        error_prepend(errp, "Cannot read '%s': ", store->path);
        return NULL;
    }
    manifest = cp_store_get_listed(store, &listed, errp);
    if (manifest) {
        manifest->pin = cp_pin_ref(pin);
    }
    return manifest;
}

CpManifest *cp_store_get(CpStore *store, int64_t id, Error **errp)
{
    CpManifest *manifest = NULL;
    CpPin *pin = NULL;
    CpSlot slot;
    bool ok = cp_catalog_get(store, id, &slot, errp);

    /* A prune may come before the pin, so read the slot again after it. */
    if (ok && slot.type == CP_SLOT_COMMITTED && store->fs->ops->lock) {
        pin = cp_pin_new(store, id, NULL);
        ok = cp_catalog_get(store, id, &slot, errp);
    }
    if (ok &&
        (slot.type == CP_SLOT_COMMITTED || slot.type == CP_SLOT_DAMAGED)) {
        manifest = get_in_slot(store, &slot, pin, errp);
    } else if (ok && errp) {
        /* Only on request, since it may open every segment. */
        explain_absence(store, id, &slot, errp);
    }
    cp_pin_unref(pin);
    return manifest;
}

CpManifest *cp_store_get_held(CpStore *store, int64_t id, Error **errp)
{
    Error *err = NULL;
    CpManifest *manifest = cp_store_get(store, id, &err);
    CpPin *pin;
    CpSlot slot;

    if (manifest || !cp_catalog_get(store, id, &slot, NULL) ||
        slot.type != CP_SLOT_DROPPED) {
        error_propagate(errp, err);
        return manifest;
    }
    /* The pin takes over, should the overlay be deleted later. */
    pin = store->fs->ops->lock ? cp_pin_new(store, id, NULL) : NULL;
    if (cp_is_held(store, &slot)) {
        g_clear_pointer(&err, error_free);
        manifest = get_in_slot(store, &slot, pin, &err);
    }
    error_propagate(errp, err);
    cp_pin_unref(pin);
    return manifest;
}

/* Sets *@again if a writer with keep may have just replaced the newest. */
static CpManifest *find_once(CpStore *store, const char *label, int64_t *slots,
                             bool *again, Error **errp)
{
    Search search = { .label_hash = cp_label_hash(store, label) };
    g_autoptr(CpManifest) manifest = NULL;
    int64_t slots_before = *slots;

    *again = false;
    *slots = cp_catalog_scan(store, true, match_slot, &search, errp);
    if (*slots < 0) {
        return NULL;
    }
    if (search.found.type == CP_SLOT_DAMAGED) {
        cp_store_damaged(store, errp, "the catalog's entry for checkpoint %"
                         PRIu64 ", which may be the one, fails its checksum; "
                         "name another by its id", search.found.id);
        return NULL;
    }
    if (search.found.type) {
        manifest = cp_store_get(store, search.found.id, errp);
        if (!manifest) {
            *again = !label && cp_store_was_pruned(store, search.found.id);
            return NULL;
        }
    }

    if (manifest && (!label || !g_strcmp0(manifest->label, label))) {
        return g_steal_pointer(&manifest);
    } else if (label) {
        error_setg(errp, "Store '%s' has no checkpoint labelled '%s'",
                   store->path, label);
    } else {
        *again = *slots != slots_before;
        error_setg(errp, "Store '%s' has no checkpoints yet", store->path);
    }
    return NULL;
}

CpManifest *cp_store_find(CpStore *store, const char *label, Error **errp)
{
    CpManifest *manifest = NULL;
    Error *err = NULL;
    int64_t slots = 0;
    bool again = true;

    for (int i = 0; again && i < FIND_ATTEMPTS; i++) {
        g_clear_pointer(&err, error_free);
        manifest = find_once(store, label, &slots, &again, &err);
    }
    error_propagate(errp, err);
    return manifest;
}

static int compare_id(const void *key, const void *listed)
{
    int64_t a = *(const int64_t *)key, b = ((const CpListed *)listed)->id;

    return (a > b) - (a < b);
}

CpListed *cp_listed_find(GArray *list, int64_t id)
{
    return list->len ? bsearch(&id, list->data, list->len, sizeof(CpListed),
                               compare_id) : NULL;
}

static int compare_gap(const void *key, const void *opaque)
{
    int64_t id = *(const int64_t *)key;
    const Gap *gap = opaque;

    return (id > gap->last) - (id < gap->first);
}

/* @id if that is listed, or else its nearest ancestor that is, or CP_NO_ID. */
static int64_t nearest_listed(const Listing *listing, int64_t id)
{
    GArray *gaps = listing->gaps;
    const Gap *gap = gaps->len ? bsearch(&id, gaps->data, gaps->len,
                                         sizeof(Gap), compare_gap) : NULL;

    if (gap) {
        return gap->ancestor;
    }
    return cp_listed_find(listing->listed, id) ? id : CP_NO_ID;
}

static void add_to_gaps(GArray *gaps, int64_t id, int64_t ancestor)
{
    Gap *last = gaps->len ? &g_array_index(gaps, Gap, gaps->len - 1) : NULL;
    Gap gap = { id, id, ancestor };

    if (last && last->last == id - 1 && last->ancestor == ancestor) {
        last->last = id;
    } else {
        g_array_append_val(gaps, gap);
    }
}

static bool add_listed(void *opaque, const CpSlot *slot)
{
    Listing *listing = opaque;
    CpListed listed = listed_of(slot);

    listed.ancestor = nearest_listed(listing, slot->parent);
    if (slot->label_hash) {
        g_hash_table_insert(listing->label_owners,
                            GSIZE_TO_POINTER(slot->label_hash),
                            GSIZE_TO_POINTER(slot->id));
    }

    if (slot->type == CP_SLOT_COMMITTED || slot->type == CP_SLOT_DAMAGED) {
        g_array_append_val(listing->listed, listed);
    } else if (slot->type == CP_SLOT_DROPPED && listed.ancestor != CP_NO_ID) {
        add_to_gaps(listing->gaps, slot->id, listed.ancestor);
    }
    return true;
}

static void mark_label_owner(void *hash, void *id, void *list)
{
    CpListed *listed = cp_listed_find(list, GPOINTER_TO_SIZE(id));

    if (listed) {
        listed->labelled = true;
    }
}

/* Replaces *@id with its nearest_listed(). */
static GArray *list_all(CpStore *store, int64_t *id, Error **errp)
{
    g_autoptr(GArray) list = g_array_new(false, false, sizeof(CpListed));
    g_autoptr(GArray) gaps = g_array_new(false, false, sizeof(Gap));
    g_autoptr(GHashTable) label_owners = g_hash_table_new(NULL, NULL);
    Listing listing = { list, gaps, label_owners };

    if (cp_catalog_scan(store, false, add_listed, &listing, errp) < 0) {
        return NULL;
    }
    g_hash_table_foreach(label_owners, mark_label_owner, list);
    *id = nearest_listed(&listing, *id);
    return g_steal_pointer(&list);
}

GArray *cp_store_list(CpStore *store, Error **errp)
{
    return list_all(store, &(int64_t) { CP_NO_ID }, errp);
}

GArray *cp_store_list_ancestry(CpStore *store, int64_t id, Error **errp)
{
    g_autoptr(GArray) list = list_all(store, &id, errp);
    GArray *line = list ? g_array_new(false, false, sizeof(CpListed)) : NULL;
    const CpListed *listed;

    while (list && (listed = cp_listed_find(list, id))) {
        g_array_append_vals(line, listed, 1);
        id = listed->ancestor;
    }
    return line;
}
