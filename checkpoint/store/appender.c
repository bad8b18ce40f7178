/*
 * Appending chunks to a store
 *
 * An appender writes only to segments that it created, so any number of them
 * share a store.  In a large transaction one sync follows another while it
 * writes, so the disk works all along, and the commit has little to wait for.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/util/array.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/units.h"
#include "internal.h"

/* Less than this is left to the commit. */
#define EARLY_SYNC_BYTES (8 * MiB)
/* After each so many chunks, it is asked whether the last sync has ended. */
#define POLL_CHUNKS 64

typedef struct Extent {
    uint32_t segment;
    uint32_t chunks;
    uint32_t end; /* file offset */
    uint64_t nonce;
} Extent;

struct CpAppended {
    CpStore *store;
    CpRef first; /* 0 if there are none, or once they are synced */
    Extent before; /* where the chunks that were handed over earlier end */
    GArray *filled; /* of Extent: the segments that these have filled */
    CpOutput *full; /* the last of those; the others are synced */
    /* Set by the hand-over */
    CpOutput *out;
    Extent tail;
};

struct CpAppender {
    CpStore *store; /* which outlives it */
    CpRing *ring;
    CpBatches *batches;
    uint64_t serial; /* for the nonces of an encrypted store */

    CpOutput *out; /* the segment being appended to, if any */
    Extent tail; /* that segment, batches included; else the highest seen */
    CpOutput *syncing; /* the one that the ring is syncing, or NULL */
    CpAppended *open; /* the chunks since the last hand-over */
    uint64_t open_bytes;
    int64_t slots_seen; /* no lower id needs a segment above @tail */
};

static void open_after(CpAppender *app, Extent before)
{
    app->open = g_new(CpAppended, 1);
    *app->open = (CpAppended) {
        .store = app->store,
        .before = before,
        .filled = g_array_new(false, false, sizeof(Extent)),
    };
    app->open_bytes = 0;
}

void cp_appended_free(CpAppended *chunks)
{
    cp_output_unref(chunks->full);
    cp_output_unref(chunks->out);
    g_array_unref(chunks->filled);
    g_free(chunks);
}

CpAppender *cp_appender_new(CpStore *store)
{
    CpAppender *app = g_new0(CpAppender, 1);

    app->store = store;
    app->ring = cp_ring_new(store);
    app->batches = cp_batches_new(app->ring);
    app->serial = cp_random();
    open_after(app, app->tail);
    return app;
}

void cp_appender_free(CpAppender *app)
{
    assert(!app->open->first);
    cp_batches_free(app->batches);
    cp_ring_free(app->ring);
    cp_output_unref(app->out);
    cp_appended_free(app->open);
    g_free(app);
}

bool cp_appender_uses_io_uring(CpAppender *app)
{
    return cp_ring_works(app->ring);
}

/* No chunk is in a later segment than the manifest that it was stored for. */
static bool note_segment(void *opaque, const CpSlot *slot)
{
    CpAppender *app = opaque;
    uint32_t number = MIN(cp_ref_segment(slot->manifest), UINT32_MAX);

    app->tail.segment = MAX(app->tail.segment, number);
    return slot->id >= app->slots_seen || slot->type == CP_SLOT_TAKEN;
}

/* Never reuse a lost segment's number: old references would lead to ours. */
static bool skip_used_numbers(CpAppender *app, Error **errp)
{
    int64_t count = cp_catalog_scan(app->store, true, note_segment, app, errp);

    if (count >= 0) {
        app->slots_seen = count;
    }
    return count >= 0;
}

void cp_appender_restart(CpAppender *app, uint32_t highest)
{
    assert(!app->open->first);
    g_clear_pointer(&app->out, cp_output_unref);
    app->tail.segment = MAX(app->tail.segment, highest);
    /* The first call reads the whole catalog, so do it before a checkpoint. */
    skip_used_numbers(app, NULL);
}

void cp_appender_overtake(CpAppender *app, uint32_t highest)
{
    if (highest > app->tail.segment) {
        cp_appender_restart(app, highest);
    }
}

static CpFile *open_segment(CpStore *store, uint32_t number, int flags,
                            Error **errp)
{
    g_autofree char *name = cp_segment_name(number);

    return cp_file_open(store, name, O_WRONLY | flags, errp);
}

static bool write_header(CpFile *file, const Extent *extent, uint64_t slots,
                         Error **errp)
{
    CpSegmentHeader header = {
        .number = cpu_to_le32(extent->segment),
        .entries = cpu_to_le32(CP_SEGMENT_CHUNKS),
        .durable = cpu_to_le32(extent->chunks),
        .nonce = extent->nonce,
        .slots = cpu_to_le64(slots),
    };

    return cp_segment_write_header(file, &header, errp);
}

/* Returns whether the ring's sync, if there was one, has ended. */
static bool finish_early_sync(CpAppender *app, bool wait)
{
    if (app->syncing && cp_output_finish_sync(app->syncing, app->ring, wait)) {
        app->syncing = NULL;
    }
    return !app->syncing;
}

static void start_early_sync(CpAppender *app)
{
    CpOutput *full = app->open->full;

    if (full && cp_output_start_sync(full, app->ring, 1)) {
        app->syncing = full;
    } else if (cp_output_start_sync(app->out, app->ring, EARLY_SYNC_BYTES)) {
        app->syncing = app->out;
    }
}

static bool sync_full(CpAppended *chunks, Error **errp)
{
    return !chunks->full ||
           cp_output_sync(chunks->full, qatomic_read(&chunks->full->written),
                          errp);
}

/* The segment stays open until it is synced, but the one before it goes. */
static bool leave_segment(CpAppender *app, Error **errp)
{
    CpAppended *open = app->open;

    finish_early_sync(app, app->syncing == open->full);
    if (!cp_batches_write_out(app->batches, errp) || !sync_full(open, errp)) {
        return false;
    }
    g_array_append_val(open->filled, app->tail);
    cp_output_unref(open->full);
    open->full = g_steal_pointer(&app->out);
    return true;
}

static bool next_segment(CpAppender *app, Error **errp)
{
    CpFile *file = NULL;

    if ((app->out && !leave_segment(app, errp)) ||
        !skip_used_numbers(app, errp)) {
        return false;
    }
    while (!file) {
        Error *err = NULL;

        if (app->tail.segment >= UINT32_MAX - 1) {
            cp_store_damaged(app->store, errp, "no segment number is left");
            return false;
        }
        file = open_segment(app->store, ++app->tail.segment, O_CREAT | O_EXCL,
                            &err);
        if (!file && errno != EEXIST) {
            error_propagate(errp, err);
            return false;
        }
        error_free(err);
    }
    cp_settled_note_segment(app->store, app->tail.segment);
    app->out = cp_output_new(file, cp_ring_works(app->ring)
                             ? open_segment(app->store, app->tail.segment,
                                            O_DIRECT, NULL) : NULL);
    cp_batches_begin(app->batches, app->out);
    app->tail.chunks = 0;
    app->tail.end = CP_ENTRY_OFFSET(CP_SEGMENT_CHUNKS);
    app->tail.nonce = cp_random();
    app->open->first = app->open->first ?: cp_ref(app->tail.segment, 0);
    return write_header(file, &app->tail, 0, errp);
}

bool cp_appender_add(CpAppender *app, const CpEncoded *chunk, CpRef *ref,
                     Error **errp)
{
    const CpKeys *keys = app->store->keys;
    size_t size = le16_to_cpu(chunk->entry.size) + (keys ? CP_SEAL_SIZE : 0);
    CpChunkEntry entry = chunk->entry;
    void *room;

    /* Only a manifest can be so large. */
    if (size > CP_CHUNK_MAX) {
        error_setg(errp, "The checkpoint has too many parts for an encrypted "
                   "store");
        return false;
    }
    if ((!app->out || app->tail.chunks == CP_SEGMENT_CHUNKS) &&
        !next_segment(app, errp)) {
        return false;
    }
    if (app->tail.chunks % POLL_CHUNKS == 0 && finish_early_sync(app, false)) {
        start_early_sync(app);
    }
    entry.size = cpu_to_le16(size);
    entry.offset = cpu_to_le32(app->tail.end);
    room = cp_batches_add(app->batches, &entry, chunk->uncached, errp);
    if (!room) {
        return false;
    }
    *ref = cp_ref(app->tail.segment, app->tail.chunks++);
    if (keys) {
        cp_keys_seal(keys, *ref, chunk, app->serial++, room);
    } else {
        memcpy(room, chunk->data, size);
    }
    app->tail.end += size;
    app->open_bytes += size + sizeof(CpChunkEntry);
    app->open->first = app->open->first ?: *ref;
    return true;
}

bool cp_appender_flush_ref(CpAppender *app, CpRef ref, Error **errp)
{
    return !app->out || cp_ref_segment(ref) != app->tail.segment ||
           cp_ref_ordinal(ref) < cp_batches_written(app->batches) ||
           cp_batches_write_out(app->batches, errp);
}

CpAppended *cp_appender_hand_over(CpAppender *app, uint64_t *bytes,
                                  Error **errp)
{
    CpAppended *chunks = app->open;

    if (app->out && !cp_batches_write_out(app->batches, errp)) {
        return NULL;
    }
    finish_early_sync(app, true);
    chunks->out = cp_output_ref(app->out);
    chunks->tail = app->tail;
    *bytes += app->open_bytes;
    open_after(app, chunks->first ? app->tail : chunks->before);
    return chunks;
}

bool cp_appended_sync(CpAppended *chunks, Error **errp)
{
    /* Writes to a deleted file succeed, so check that it is still there. */
    if (chunks->first &&
        (!sync_full(chunks, errp) ||
         !cp_output_sync(chunks->out, chunks->tail.end, errp) ||
         !cp_store_check_present(chunks->store, chunks->out->file, errp) ||
         (chunks->tail.segment != chunks->before.segment &&
          !cp_dir_sync(chunks->store, CP_SEGMENT_DIR, errp)))) {
        return false;
    }
    chunks->first = 0;
    return true;
}

/* Errors are ignored: later writers then only store some chunks again. */
void cp_appended_publish(CpAppended *chunks, int64_t slots)
{
    FOR_EACH_ELEMENT(const Extent, extent, chunks->filled) {
        g_autoptr(CpFile) file = open_segment(chunks->store, extent->segment, 0,
                                              NULL);

        if (file) {
            write_header(file, extent, slots, NULL);
        }
    }
    if (chunks->out) {
        write_header(chunks->out->file, &chunks->tail, slots, NULL);
    }
}

void cp_appender_take_back(CpAppender *app, CpAppended *chunks)
{
    if (chunks->first) {
        app->open->first = chunks->first;
        app->open->before = chunks->before;
        g_array_append_vals(app->open->filled, chunks->filled->data,
                            chunks->filled->len);
    }
}

static void cut_segment(CpAppender *app, uint32_t number)
{
    g_autoptr(CpFile) file = open_segment(app->store, number, 0, NULL);
    const Extent *before = &app->open->before;
    uint64_t end = number == before->segment ? before->end : 0;

    /* Another writer may get its number. */
    cp_settled_forget(app->store);
    /* Empty it first: a reader may have it open when its number is reused. */
    if (file && file->ops->truncate(file->handle, end) == 0 && !end) {
        /* Its cached entries would pass for those of the next file. */
        cp_segments_close(app->store);
        cp_dir_remove(app->store, file->name, NULL);
    }
}

CpRef cp_appender_rollback(CpAppender *app)
{
    CpAppended *dropped = app->open;
    CpRef first = dropped->first;
    /* Our segments' names may belong to another store's by now. */
    bool cut = first && cp_store_check_present(app->store, app->out
                                               ? app->out->file : NULL, NULL);

    cp_batches_drop(app->batches);
    finish_early_sync(app, true);
    for (unsigned i = 0; cut && i < dropped->filled->len; i++) {
        cut_segment(app, g_array_index(dropped->filled, Extent, i).segment);
    }
    if (cut && app->out) {
        cut_segment(app, app->tail.segment);
    }
    /* After a failed sync, what a file will hold is unknown: start another. */
    if (first) {
        g_clear_pointer(&app->out, cp_output_unref);
    }
    open_after(app, dropped->before);
    cp_appended_free(dropped);
    return first;
}
