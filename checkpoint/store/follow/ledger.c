/*
 * Which chunk of the destination stands for which of the source
 *
 * A reference keeps its meaning, so a pair holds for as long as the destination
 * has not collected its half.  A node is entered once all below it has arrived.
 *
 * The saved ledger only spares a restarted follower some fetching.  So one that
 * is damaged, or of another source, is ignored.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bswap.h"
#include "internal.h"

#define HEIGHT_BITS 3
#define PAIR_SIZE (2 * sizeof(uint64_t))

struct CpLedger {
    CpStore *source;
    CpStore *dest;
    GHashTable *copies; /* key_of() -> CpRef */
    CpLedgerHead head; /* in the byte order of the disk */
    CpLive source_live;
    CpLive dest_live;
};

static void *key_of(CpRef ref, int height)
{
    return GSIZE_TO_POINTER(ref << HEIGHT_BITS | height);
}

/*
 * After "cp -r", two stores have the same hashes but go on to give the same
 * references to different chunks.  A checkpoint's uid tells them apart.
 */
static bool is_of_source(CpLedger *ledger, const CpLedgerHead *head)
{
    CpSlot slot;

    return !memcmp(&head->source, &ledger->head.source, sizeof(CpHash)) &&
           cp_catalog_get(ledger->source, le64_to_cpu(head->id), &slot, NULL) &&
           slot.uid && slot.uid == le64_to_cpu(head->uid);
}

static void load(CpLedger *ledger)
{
    g_autoptr(CpFile) file = cp_file_open(ledger->dest, CP_LEDGER_FILE,
                                          O_RDONLY, NULL);
    int64_t size = file ? cp_file_size(file, NULL) : -1;
    int64_t end = size - (int64_t)sizeof(CpHash);
    g_autofree uint8_t *data = end >= (int64_t)sizeof(CpLedgerHead)
                               ? g_try_malloc(size) : NULL;
    CpHash hash;

    if (!data || cp_file_read_some(file, data, size, 0, NULL) != size) {
        return;
    }
    hash = cp_store_hash(ledger->dest, data, end);
    if (memcmp(&hash, data + end, sizeof(hash)) ||
        !is_of_source(ledger, (CpLedgerHead *)data)) {
        return;
    }
    ledger->head = *(CpLedgerHead *)data;
    for (int64_t at = sizeof(CpLedgerHead); at < end; at += PAIR_SIZE) {
        g_hash_table_insert(ledger->copies,
                            GSIZE_TO_POINTER(ldq_le_p(data + at)),
                            GSIZE_TO_POINTER(ldq_le_p(data + at + 8)));
    }
}

CpLedger *cp_ledger_new(CpStore *source, CpStore *dest)
{
    CpLedger *ledger = g_new0(CpLedger, 1);

    ledger->source = source;
    ledger->dest = dest;
    ledger->copies = g_hash_table_new(NULL, NULL);
    ledger->head.source = cp_store_hash(source, CP_LEDGER_FILE,
                                        strlen(CP_LEDGER_FILE));
    load(ledger);
    return ledger;
}

void cp_ledger_free(CpLedger *ledger)
{
    g_hash_table_unref(ledger->copies);
    cp_chunk_set_free(ledger->source_live.chunks);
    cp_chunk_set_free(ledger->dest_live.chunks);
    g_free(ledger);
}

CpRef cp_ledger_get(CpLedger *ledger, const CpLive *live, CpRef ref, int height)
{
    CpRef copy = GPOINTER_TO_SIZE(g_hash_table_lookup(ledger->copies,
                                                      key_of(ref, height)));

    /* A reference that is too large for a key cannot have been fetched. */
    return copy && cp_ref_segment(ref) <= UINT32_MAX && cp_live_has(live, copy)
           ? copy : 0;
}

void cp_ledger_put(CpLedger *ledger, CpRef ref, int height, CpRef copy)
{
    g_hash_table_insert(ledger->copies, key_of(ref, height),
                        GSIZE_TO_POINTER(copy));
}

void cp_ledger_rely_on(CpLedger *ledger, const CpManifest *manifest)
{
    if (manifest->id >= le64_to_cpu(ledger->head.id)) {
        ledger->head.id = cpu_to_le64(manifest->id);
        ledger->head.uid = cpu_to_le64(manifest->uid);
    }
}

uint64_t cp_ledger_bytes(CpLedger *ledger)
{
    return sizeof(CpLedgerHead) + sizeof(CpHash) +
           g_hash_table_size(ledger->copies) * PAIR_SIZE;
}

bool cp_ledger_save(CpLedger *ledger, Error **errp)
{
    size_t size = cp_ledger_bytes(ledger), at = sizeof(CpLedgerHead);
    g_autofree uint8_t *data = g_malloc(size);
    GHashTableIter iter;
    void *key, *copy;

    *(CpLedgerHead *)data = ledger->head;
    g_hash_table_iter_init(&iter, ledger->copies);
    for (; g_hash_table_iter_next(&iter, &key, &copy); at += PAIR_SIZE) {
        stq_le_p(data + at, GPOINTER_TO_SIZE(key));
        stq_le_p(data + at + 8, GPOINTER_TO_SIZE(copy));
    }
    *(CpHash *)(data + at) = cp_store_hash(ledger->dest, data, at);
    return cp_file_replace(ledger->dest, CP_LEDGER_FILE, data, size, errp);
}

/* NULL if @store's list cannot be read. */
static const CpLive *read_live(CpStore *store, CpLive *live)
{
    return cp_live_update(store, live, NULL) >= 0 && !live->damaged ? live
                                                                    : NULL;
}

GArray *cp_ledger_tidy(CpLedger *ledger, bool *blind)
{
    const CpLive *theirs = read_live(ledger->source, &ledger->source_live);
    const CpLive *ours = read_live(ledger->dest, &ledger->dest_live);
    GArray *blocks = g_array_new(false, false, sizeof(CpRef));
    GHashTableIter iter;
    void *key, *value;

    g_hash_table_iter_init(&iter, ledger->copies);
    while (g_hash_table_iter_next(&iter, &key, &value)) {
        CpRef ref = GPOINTER_TO_SIZE(key) >> HEIGHT_BITS;
        CpRef copy = GPOINTER_TO_SIZE(value);

        if ((theirs && !cp_live_has(theirs, ref)) ||
            (ours && !cp_live_has(ours, copy))) {
            g_hash_table_iter_remove(&iter);
        } else if (key == key_of(ref, 0)) {
            g_array_append_val(blocks, copy);
        }
    }
    *blind = !theirs;
    return blocks;
}
