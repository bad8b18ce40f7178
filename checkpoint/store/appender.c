/*
 * Appending chunks to a store
 *
 * An appender writes only to segments that it created, so any number of them
 * share a store.  One batch is filled while the previous one is being written,
 * with io_uring where the host allows it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <liburing.h>
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/units.h"
#include "internal.h"

#define BATCH_BYTES (1 * MiB)
#define BATCH_CHUNKS 2048
#define BATCH_WRITES 2 /* its data, and its entries */

typedef struct Batch {
    uint32_t chunks;
    uint32_t bytes;
    CpChunkEntry entries[BATCH_CHUNKS];
    uint8_t data[BATCH_BYTES];
} Batch;

typedef struct Write {
    const uint8_t *buf;
    size_t size;
    uint64_t offset;
    size_t done;
} Write;

typedef struct Extent {
    uint32_t segment;
    uint32_t chunks;
    uint32_t end; /* file offset */
    uint64_t nonce;
} Extent;

struct CpAppender {
    CpStore *store; /* which outlives it */
    Batch *filling;
    Batch *writing;
    uint64_t serial; /* for the nonces of an encrypted store */

    bool has_ring; /* atomic */
    struct io_uring ring;
    Write writes[BATCH_WRITES]; /* of @writing, to @file */
    unsigned started; /* how many of @writes */
    unsigned in_ring; /* and how many of those the ring has yet to finish */

    CpFile *file; /* the segment being appended to, if any */
    Extent tail; /* that segment, batches included; else the highest seen */
    Extent synced; /* @tail at the last sync, if that segment is still ours */
    GArray *filled; /* of Extent: the segments that this transaction filled */
    CpRef first_unsynced;
    uint64_t unsynced_bytes;
    int64_t slots_seen; /* no lower id needs a segment above @tail */
    int64_t slots_published;
};

CpAppender *cp_appender_new(CpStore *store)
{
    CpAppender *app = g_new0(CpAppender, 1);

    app->store = store;
    app->has_ring = store->fs->ops->fd &&
                    io_uring_queue_init(BATCH_WRITES, &app->ring, 0) == 0;
    app->filling = g_new0(Batch, 1);
    app->writing = g_new0(Batch, 1);
    app->serial = cp_random();
    app->filled = g_array_new(false, false, sizeof(Extent));
    return app;
}

static void drop_ring(CpAppender *app)
{
    if (app->has_ring) {
        io_uring_queue_exit(&app->ring);
        qatomic_set(&app->has_ring, false);
    }
}

void cp_appender_free(CpAppender *app)
{
    assert(!app->first_unsynced && !app->started);
    cp_file_close(app->file);
    g_array_unref(app->filled);
    g_free(app->filling);
    g_free(app->writing);
    drop_ring(app);
    g_free(app);
}

bool cp_appender_uses_io_uring(CpAppender *app)
{
    return qatomic_read(&app->has_ring);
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
    assert(!app->first_unsynced);
    g_clear_pointer(&app->file, cp_file_close);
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

static CpFile *open_segment(CpAppender *app, uint32_t number, int flags,
                            Error **errp)
{
    g_autofree char *name = cp_segment_name(number);

    return cp_file_open(app->store, name, O_WRONLY | flags, errp);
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

static void reap_ring(CpAppender *app)
{
    while (app->in_ring) {
        struct io_uring_cqe *cqe;

        if (io_uring_wait_cqe(&app->ring, &cqe) == 0) {
            Write *w = io_uring_cqe_get_data(cqe);

            w->done = MAX(cqe->res, 0);
            io_uring_cqe_seen(&app->ring, cqe);
            app->in_ring--;
        }
    }
}

/* @buf and the segment's file must last until finish_writes(). */
static void start_write(CpAppender *app, const void *buf, size_t size,
                        uint64_t offset)
{
    struct io_uring_sqe *sqe;
    Write *w;

    assert(app->started < BATCH_WRITES);
    w = &app->writes[app->started++];
    *w = (Write) { .buf = buf, .size = size, .offset = offset };
    if (!app->has_ring) {
        return;
    }

    sqe = io_uring_get_sqe(&app->ring);
    io_uring_prep_write(sqe, app->file->ops->fd(app->file->handle), buf, size,
                        offset);
    io_uring_sqe_set_data(sqe, w);
    if (io_uring_submit(&app->ring) == 1) {
        app->in_ring++;
    } else {
        reap_ring(app);
        drop_ring(app);
    }
}

static bool finish_writes(CpAppender *app, Error **errp)
{
    bool ok = true;

    reap_ring(app);
    /* What the ring did not write, for whatever reason, is written here. */
    for (unsigned i = 0; ok && i < app->started; i++) {
        Write *w = &app->writes[i];

        ok = cp_file_write(app->file, w->buf + w->done, w->size - w->done,
                           w->offset + w->done, errp);
    }
    app->started = 0;
    return ok;
}

/* Start writing the batch that was being filled, and take the other. */
static bool submit(CpAppender *app, Error **errp)
{
    Batch *batch = app->filling;

    if (!finish_writes(app, errp)) {
        return false;
    }
    if (batch->chunks) {
        start_write(app, batch->data, batch->bytes,
                    app->tail.end - batch->bytes);
        start_write(app, batch->entries, batch->chunks * sizeof(CpChunkEntry),
                    CP_ENTRY_OFFSET(app->tail.chunks - batch->chunks));
    }
    app->filling = app->writing;
    app->filling->chunks = app->filling->bytes = 0;
    app->writing = batch;
    return true;
}

static bool write_out(CpAppender *app, Error **errp)
{
    /* The second waits for the batch that the first has started. */
    return submit(app, errp) && submit(app, errp);
}

static bool next_segment(CpAppender *app, Error **errp)
{
    if (app->file) {
        if (!write_out(app, errp) || !cp_file_sync(app->file, errp)) {
            return false;
        }
        g_array_append_val(app->filled, app->tail);
        g_clear_pointer(&app->file, cp_file_close);
    }
    if (!skip_used_numbers(app, errp)) {
        return false;
    }
    while (!app->file) {
        Error *err = NULL;

        if (app->tail.segment >= UINT32_MAX - 1) {
            cp_store_damaged(app->store, errp, "no segment number is left");
            return false;
        }
        app->file = open_segment(app, ++app->tail.segment, O_CREAT | O_EXCL,
                                 &err);
        if (!app->file && errno != EEXIST) {
            error_propagate(errp, err);
            return false;
        }
        error_free(err);
    }
    cp_settled_note_segment(app->store, app->tail.segment);
    app->tail.chunks = 0;
    app->tail.end = CP_ENTRY_OFFSET(CP_SEGMENT_CHUNKS);
    app->tail.nonce = cp_random();
    app->first_unsynced = app->first_unsynced ?: cp_ref(app->tail.segment, 0);
    return write_header(app->file, &app->tail, 0, errp);
}

static bool make_room(CpAppender *app, size_t size, Error **errp)
{
    if (!app->file || app->tail.chunks == CP_SEGMENT_CHUNKS) {
        return next_segment(app, errp);
    }
    if (app->filling->chunks == BATCH_CHUNKS ||
        app->filling->bytes + size > BATCH_BYTES) {
        return submit(app, errp);
    }
    return true;
}

bool cp_appender_add(CpAppender *app, const CpEncoded *chunk, CpRef *ref,
                     Error **errp)
{
    const CpKeys *keys = app->store->keys;
    size_t size = le16_to_cpu(chunk->entry.size) + (keys ? CP_SEAL_SIZE : 0);
    Batch *batch;

    /* Only a manifest can be so large. */
    if (size > CP_CHUNK_MAX) {
        error_setg(errp, "The checkpoint has too many parts for an encrypted "
                   "store");
        return false;
    }
    if (!make_room(app, size, errp)) {
        return false;
    }
    batch = app->filling;
    batch->entries[batch->chunks] = chunk->entry;
    batch->entries[batch->chunks].size = cpu_to_le16(size);
    batch->entries[batch->chunks++].offset = cpu_to_le32(app->tail.end);
    *ref = cp_ref(app->tail.segment, app->tail.chunks++);
    if (keys) {
        cp_keys_seal(keys, *ref, chunk, app->serial++,
                     batch->data + batch->bytes);
    } else {
        memcpy(batch->data + batch->bytes, chunk->data, size);
    }
    batch->bytes += size;
    app->tail.end += size;
    app->unsynced_bytes += size + sizeof(CpChunkEntry);
    app->first_unsynced = app->first_unsynced ?: *ref;
    return true;
}

bool cp_appender_flush_ref(CpAppender *app, CpRef ref, Error **errp)
{
    uint32_t pending = app->filling->chunks + app->writing->chunks;

    return !app->file || cp_ref_segment(ref) != app->tail.segment ||
           cp_ref_ordinal(ref) + pending < app->tail.chunks ||
           write_out(app, errp);
}

bool cp_appender_sync(CpAppender *app, uint64_t *bytes, Error **errp)
{
    if (!app->unsynced_bytes) {
        return true;
    }
    /* Writes to a deleted file succeed, so check that it is still there. */
    if (!write_out(app, errp) || !cp_file_sync(app->file, errp) ||
        !cp_store_check_present(app->store, app->file, errp) ||
        (app->tail.segment != app->synced.segment &&
         !cp_dir_sync(app->store, CP_SEGMENT_DIR, errp))) {
        return false;
    }
    *bytes += app->unsynced_bytes;
    app->synced = app->tail;
    app->first_unsynced = 0;
    app->unsynced_bytes = 0;
    return true;
}

/* Errors are ignored: later writers then only store some chunks again. */
void cp_appender_publish(CpAppender *app, int64_t id)
{
    app->slots_published = MAX(app->slots_published, id + 1);
    for (unsigned i = 0; i < app->filled->len; i++) {
        Extent *extent = &g_array_index(app->filled, Extent, i);
        g_autoptr(CpFile) file = open_segment(app, extent->segment, 0, NULL);

        if (file) {
            write_header(file, extent, app->slots_published, NULL);
        }
    }
    g_array_set_size(app->filled, 0);
    if (app->file) {
        write_header(app->file, &app->tail, app->slots_published, NULL);
    }
}

static void cut_segment(CpAppender *app, uint32_t number)
{
    g_autoptr(CpFile) file = open_segment(app, number, 0, NULL);
    uint64_t end = number == app->synced.segment ? app->synced.end : 0;

    /* Another writer may get its number. */
    cp_settled_forget(app->store);
    /* Empty it first: a reader may have it open when its number is reused. */
    if (file && file->ops->truncate(file->handle, end) == 0 && !end) {
        cp_dir_remove(app->store, file->name, NULL);
    }
}

CpRef cp_appender_rollback(CpAppender *app)
{
    CpRef first = app->first_unsynced;
    /* Our segments' names may belong to another store's by now. */
    bool cut = first && cp_store_check_present(app->store, app->file, NULL);

    finish_writes(app, NULL);
    for (unsigned i = 0; cut && i < app->filled->len; i++) {
        cut_segment(app, g_array_index(app->filled, Extent, i).segment);
    }
    if (cut && app->file) {
        cut_segment(app, app->tail.segment);
    }
    /* After a failed sync, what a file will hold is unknown: start another. */
    if (first) {
        g_clear_pointer(&app->file, cp_file_close);
    }
    g_array_set_size(app->filled, 0);
    app->filling->chunks = app->filling->bytes = app->writing->chunks = 0;
    app->first_unsynced = 0;
    app->unsynced_bytes = 0;
    return first;
}
