/*
 * Which checkpoints a store must have, may have and must not have
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "model.h"

History *history_new(void)
{
    return g_ptr_array_new_with_free_func(g_free);
}

static void *version_clone(const void *version, void *opaque)
{
    return g_memdup2(version, sizeof(Version));
}

History *history_clone(History *history)
{
    return g_ptr_array_copy(history, version_clone, NULL);
}

Version *history_find(History *history, int64_t id)
{
    for (unsigned i = 0; i < history->len; i++) {
        Version *version = history->pdata[i];

        if (version->id == id) {
            return version;
        }
    }
    return NULL;
}

Version *history_newest(History *history)
{
    Version *newest = NULL;

    for (unsigned i = 0; i < history->len; i++) {
        Version *version = history->pdata[i];

        if (version->fate == FATE_KEPT &&
            (!newest || version->id > newest->id)) {
            newest = version;
        }
    }
    return newest;
}

Draft *history_branch(CpStore *store, CpWriter *writer, const Version *from)
{
    CpManifest *base = from ? cp_store_get(store, from->id, NULL) : NULL;

    if (base && !base->pin) {
        g_clear_pointer(&base, cp_manifest_unref);
    }
    return draft_new(writer, base ? from : NULL, base);
}

Version *history_commit(History *history, Draft *draft, Error **errp)
{
    g_autofree Version *version = g_new(Version, 1);
    bool ok = draft_commit(draft, version, errp);

    if (version->id != CP_NO_ID) {
        g_assert_null(history_find(history, version->id));
        g_ptr_array_add(history, g_steal_pointer(&version));
    }
    return ok ? history->pdata[history->len - 1] : NULL;
}

bool history_drop(History *history, CpStore *store, const int64_t *ids,
                  size_t count, Error **errp)
{
    bool ok = cp_store_drop(store, ids, count, errp);

    for (size_t i = 0; i < count; i++) {
        Version *version = history_find(history, ids[i]);

        if (version && version->fate != FATE_GONE) {
            version->fate = FATE_UNSURE;
            version->dropped = ok;
        }
    }
    return ok;
}

bool history_collect(History *history, CpStore *store, CpCollection *collection,
                     Error **errp)
{
    bool ok = cp_store_collect(store, collection, errp);

    for (unsigned i = 0; i < history->len; i++) {
        Version *version = history->pdata[i];

        if (version->dropped && ok) {
            version->fate = FATE_GONE;
        }
        version->dropped = false;
    }
    return ok;
}

bool history_prune(History *history, CpStore *store, const int64_t *ids,
                   size_t count, Error **errp)
{
    return history_drop(history, store, ids, count, errp) &&
           history_collect(history, store, &(CpCollection) { .wait = true },
                           errp);
}

bool history_note_copy(History *from, History *to, const int64_t *ids,
                       size_t count, bool ok)
{
    for (size_t i = 0; i < count; i++) {
        Version *version = history_find(to, ids[i]);

        if (!version) {
            version = version_clone(history_find(from, ids[i]), NULL);
            version->announced = false;
            version->fate = FATE_UNSURE;
            g_ptr_array_add(to, version);
        }
        version->announced |= ok;
        version->dropped = false;
        if (version->fate != FATE_KEPT) {
            version->fate = ok ? FATE_KEPT : FATE_UNSURE;
        }
    }
    return ok;
}

bool history_copy(History *from, History *to, CpCopy *copy, const int64_t *ids,
                  size_t count, Error **errp)
{
    return history_note_copy(from, to, ids, count,
                             cp_store_copy(copy, ids, count, errp));
}

static void refuse_damage(void *opaque, int64_t id, const char *why)
{
    g_error("Verifying found damage to checkpoint %" PRId64 ": %s", id, why);
}

uint64_t assert_verifies(CpStore *store)
{
    CpVerified verified;

    cp_store_verify(store, refuse_damage, NULL, NULL, &verified, &error_abort);
    return verified.checkpoints;
}

void history_check(History *history, CpStore *store)
{
    g_autoptr(GArray) list = cp_store_list(store, &error_abort);
    unsigned known = 0;

    for (unsigned i = 0; i < history->len; i++) {
        const Version *version = history->pdata[i];
        bool listed = cp_listed_find(list, version->id);

        if (listed || version->fate == FATE_KEPT) {
            version_loads(version, store, &error_abort);
            g_assert_true(listed);
            g_assert_cmpint(version->fate, !=, FATE_GONE);
        }
        known += listed;
    }
    g_assert_cmpuint(list->len, ==, known);
    g_assert_cmpuint(assert_verifies(store), ==, known);
}

void history_settle(History *history, CpStore *store)
{
    g_autoptr(GArray) list = cp_store_list(store, &error_abort);

    for (unsigned i = history->len; i-- > 0;) {
        Version *version = history->pdata[i];

        version->dropped = false;
        if (version->fate != FATE_UNSURE) {
            continue;
        }
        if (cp_listed_find(list, version->id)) {
            version->fate = FATE_KEPT;
        } else if (version->announced) {
            version->fate = FATE_GONE;
        } else {
            /* Nobody was told of it, so its id may be given out again. */
            g_ptr_array_remove_index(history, i);
        }
    }
}

void assert_error(Error **errp, const char *pattern)
{
    g_assert_nonnull(*errp);
    if (!g_pattern_match_simple(pattern, error_get_pretty(*errp))) {
        g_error("\"%s\" does not match \"%s\"", error_get_pretty(*errp),
                pattern);
    }
    g_clear_pointer(errp, error_free);
}
