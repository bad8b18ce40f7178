/*
 * Reading chunks one at a time, and saying what is wrong with those that fail
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "chunk.h"

/* What looks like damage may be a stale cache, or a prune's rewrite. */
#define ATTEMPTS 4

bool cp_entry_is_sound(const CpChunkEntry *entry, int depth_max)
{
    if (entry->encoding == CP_ENCODING_DELTA) {
        return entry->depth >= 1 && entry->depth <= depth_max &&
               cp_ref_is_chunk(le64_to_cpu(entry->source));
    }
    return entry->encoding >= CP_ENCODING_RAW &&
           entry->encoding < CP_ENCODING_DELTA && !entry->depth &&
           !entry->source;
}

static void set_damaged(CpStore *store, CpRef ref, const char *how,
                        Error **errp)
{
    cp_store_damaged(store, errp, "chunk %u of segment %08" PRIx64 " %s",
                     cp_ref_ordinal(ref), cp_ref_segment(ref), how);
}

static void set_missing(CpStore *store, CpRef ref, Error **errp)
{
    error_setg(errp, "Store '%s' lacks chunk %u of segment %08" PRIx64 ": it "
               "is damaged, or the checkpoint has just been pruned",
               store->path, cp_ref_ordinal(ref), cp_ref_segment(ref));
}

CpSegment *cp_chunk_segment(CpStore *store, CpRef ref, Error **errp)
{
    ERRP_GUARD();
    CpSegment *segment = cp_segment_get(store, cp_ref_segment(ref), errp);

    if (!segment && errno == ENOENT) {
        g_clear_pointer(errp, error_free);
        set_missing(store, ref, errp);
    }
    return segment;
}

/*
 * NFS does not keep a file for those who have it open on other hosts, so after
 * a prune there a read fails with ESTALE.  The name leads to the new file.
 */
static bool reopen_if_stale(CpStore *store, int *attempts, Error **errp)
{
    if (errno != ESTALE) {
        return false;
    }
    cp_segments_close(store);
    if (++*attempts == ATTEMPTS) {
        return false;
    }
    g_clear_pointer(errp, error_free);
    errno = 0;
    return true;
}

static bool read_entry(CpStore *store, CpRef ref, CpChunkEntry *entry,
                       Error **errp)
{
    for (int i = 0; i < ATTEMPTS; i++) {
        g_autoptr(CpSegment) segment = cp_chunk_segment(store, ref, errp);

        if (!segment ||
            !cp_segment_entries(segment, cp_ref_ordinal(ref), 1, entry, errp)) {
            return false;
        }
        if (cp_entry_is_sound(entry, CP_DEPTH_MAX)) {
            return true;
        }
        cp_segment_distrust(segment, cp_ref_ordinal(ref), entry);
    }
    set_missing(store, ref, errp);
    return false;
}

bool cp_chunk_entry(CpStore *store, CpRef ref, CpChunkEntry *entry,
                    Error **errp)
{
    Error *err = NULL;
    int attempts = 0;
    bool ok;

    do {
        ok = read_entry(store, ref, entry, &err);
    } while (!ok && reopen_if_stale(store, &attempts, &err));
    error_propagate(errp, err);
    return ok;
}

CpEncoded cp_chunk_unseal(CpStore *store, CpRef ref, CpChunkEntry entry,
                          void *data)
{
    CpEncoded chunk = { entry, data };

    if (store->keys) {
        chunk.data = cp_keys_unseal(store->keys, ref, &chunk.entry, data);
    }
    return chunk;
}

ssize_t cp_chunk_expand(CpStore *store, const CpEncoded *chunk,
                        const void *source, void *out, size_t room)
{
    const CpChunkEntry *entry = &chunk->entry;
    ssize_t size = chunk->data ? cp_decode(entry, chunk->data,
                                           entry->depth ? source : NULL, out,
                                           room) : -1;
    CpHash hash;

    if (size < 0) {
        return -1;
    }
    hash = cp_store_hash(store, out, size);
    return memcmp(&hash, &entry->hash, sizeof(hash)) ? -1 : size;
}

ssize_t cp_chunk_decode(CpStore *store, CpRef ref, CpChunkEntry entry,
                        void *data, const void *source, void *out, size_t room)
{
    CpEncoded chunk = cp_chunk_unseal(store, ref, entry, data);

    return cp_chunk_expand(store, &chunk, source, out, room);
}

static bool read_block(CpStore *store, CpRef ref, void *buf, int depth_max,
                       Error **errp);

/* The careful way: one chunk, with every failure explained. */
static ssize_t read_one(CpStore *store, CpRef ref, void *buf, size_t room,
                        int depth_max, Error **errp)
{
    const char *how = NULL;

    for (int i = 0; i < ATTEMPTS; i++) {
        g_autoptr(CpSegment) segment = cp_chunk_segment(store, ref, errp);
        g_autofree uint8_t *data = NULL;
        CpChunkEntry entry;
        ssize_t size;

        if (!segment || !cp_segment_entries(segment, cp_ref_ordinal(ref), 1,
                                            &entry, errp)) {
            return -1;
        }
        /* The first block of @data is for a delta's source. */
        data = g_malloc(CP_BLOCK_SIZE + le16_to_cpu(entry.size));
        size = cp_file_read_some(segment->file, data + CP_BLOCK_SIZE,
                                 le16_to_cpu(entry.size),
                                 le32_to_cpu(entry.offset), errp);
        if (size < 0) {
            return -1;
        }

        if (!cp_entry_is_sound(&entry, depth_max)) {
            how = entry.encoding ? "has a malformed entry" : NULL;
        } else if (size < le16_to_cpu(entry.size)) {
            how = "is cut off";
        } else if (entry.depth && !read_block(store, le64_to_cpu(entry.source),
                                              data, entry.depth - 1, errp)) {
            cp_segment_distrust(segment, cp_ref_ordinal(ref), &entry);
            return -1;
        } else {
            size = cp_chunk_decode(store, ref, entry, data + CP_BLOCK_SIZE,
                                   data, buf, room);
            if (size >= 0) {
                return size;
            }
            how = "fails its checksum";
        }
        cp_segment_distrust(segment, cp_ref_ordinal(ref), &entry);
    }
    if (how) {
        set_damaged(store, ref, how, errp);
    } else {
        set_missing(store, ref, errp);
    }
    return -1;
}

static bool read_block(CpStore *store, CpRef ref, void *buf, int depth_max,
                       Error **errp)
{
    ssize_t size = read_one(store, ref, buf, CP_BLOCK_SIZE, depth_max, errp);

    if (size >= 0 && size != CP_BLOCK_SIZE) {
        set_damaged(store, ref, "is no block", errp);
    }
    return size == CP_BLOCK_SIZE;
}

ssize_t cp_chunk_read(CpStore *store, CpRef ref, void *buf, size_t room,
                      Error **errp)
{
    Error *err = NULL;
    int attempts = 0;
    ssize_t size;

    do {
        size = read_one(store, ref, buf, room, CP_DEPTH_MAX, &err);
    } while (size < 0 && reopen_if_stale(store, &attempts, &err));
    error_propagate(errp, err);
    return size;
}

static bool read_blocks(CpStore *store, const CpRef *refs, size_t count,
                        void *buf, Error **errp)
{
    CpGathered result = cp_gather(store, refs, count, buf, errp);

    for (size_t i = 0; result == CP_GATHER_DOUBTFUL && i < count; i++) {
        if (refs[i] != CP_REF_ZERO &&
            !read_block(store, refs[i], buf + i * CP_BLOCK_SIZE, CP_DEPTH_MAX,
                        errp)) {
            return false;
        }
    }
    return result != CP_GATHER_FAILED;
}

bool cp_store_read_sparse(CpStore *store, const CpRef *refs, size_t count,
                          void *buf, Error **errp)
{
    Error *err = NULL;
    int attempts = 0;
    bool ok;

    do {
        ok = read_blocks(store, refs, count, buf, &err);
    } while (!ok && reopen_if_stale(store, &attempts, &err));
    error_propagate(errp, err);
    return ok;
}

bool cp_store_read_blocks(CpStore *store, const CpRef *refs, size_t count,
                          void *buf, Error **errp)
{
    for (size_t i = 0; i < count; i++) {
        if (refs[i] == CP_REF_ZERO) {
            memset(buf + i * CP_BLOCK_SIZE, 0, CP_BLOCK_SIZE);
        }
    }
    return cp_store_read_sparse(store, refs, count, buf, errp);
}

bool cp_store_blocks_equal(CpStore *store, CpRef a, CpRef b, bool *equal,
                           Error **errp)
{
    const CpRef refs[] = { a, b };
    uint8_t blocks[2][CP_BLOCK_SIZE];
    CpChunkEntry entries[2];

    *equal = a == b;
    if (*equal || !cp_ref_is_chunk(a) || !cp_ref_is_chunk(b)) {
        return true;
    }
    if (!cp_chunk_entry(store, a, &entries[0], errp) ||
        !cp_chunk_entry(store, b, &entries[1], errp)) {
        return false;
    }
    /*
     * If even half of the hashes match, the other half may be damaged, so read
     * the blocks.  If encrypted, only reading shows that an entry is genuine.
     */
    if (store->keys || entries[0].hash.low == entries[1].hash.low ||
        entries[0].hash.high == entries[1].hash.high) {
        if (!cp_store_read_blocks(store, refs, 2, blocks, errp)) {
            return false;
        }
        *equal = !memcmp(blocks[0], blocks[1], CP_BLOCK_SIZE);
    }
    return true;
}
