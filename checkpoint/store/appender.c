/*
 * Appending chunks to a store
 *
 * An appender writes only to segments that it created, so any number of them
 * share a store without a lock.  It reuses the chunks that were durable when
 * it started, and its own.  One batch is compressed while the previous one is
 * being written.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/cutils.h"
#include "qemu/units.h"
#include "internal.h"

#define BATCH_BYTES (1 * MiB)
#define BATCH_CHUNKS 2048

typedef struct Batch {
    uint32_t chunks;
    uint32_t bytes;
    CpChunkEntry entries[BATCH_CHUNKS];
    uint8_t data[BATCH_BYTES];
} Batch;

typedef struct Extent {
    uint32_t segment;
    uint32_t chunks;
    uint32_t end; /* file offset */
} Extent;

struct CpAppender {
    CpStore *store;
    CpIndex *index; /* loaded on first use */
    CpWriteQueue *queue;
    Batch *filling;
    Batch *writing;

    CpFile *file; /* the segment being appended to, if any */
    Extent tail; /* that segment with all batches, or the highest one seen */
    Extent synced; /* @tail at the last sync, if that segment is still ours */
    GArray *filled; /* numbers of the segments that filled up since then */
    CpRef first_unsynced;
    uint64_t unsynced_bytes;
};

CpAppender *cp_appender_new(CpStore *store)
{
    CpAppender *app = g_new0(CpAppender, 1);

    app->store = cp_store_ref(store);
    app->queue = cp_write_queue_new();
    app->filling = g_new0(Batch, 1);
    app->writing = g_new0(Batch, 1);
    app->filled = g_array_new(false, false, sizeof(uint32_t));
    return app;
}

void cp_appender_free(CpAppender *app)
{
    cp_appender_rollback(app);
    cp_file_unref(app->file);
    g_clear_pointer(&app->index, cp_index_free);
    g_array_unref(app->filled);
    g_free(app->filling);
    g_free(app->writing);
    cp_write_queue_free(app->queue);
    cp_store_unref(app->store);
    g_free(app);
}

bool cp_appender_uses_io_uring(CpAppender *app)
{
    return cp_write_queue_uses_io_uring(app->queue);
}

static CpFile *open_segment(CpAppender *app, uint32_t number, int flags,
                            Error **errp)
{
    g_autofree char *name = cp_segment_name(number);

    return cp_file_open(app->store, name, flags, errp);
}

/* A segment that cannot be read only costs some deduplication. */
static void index_segment(CpAppender *app, uint32_t number,
                          CpChunkEntry *entries)
{
    g_autoptr(CpFile) file = open_segment(app, number, O_RDONLY, NULL);
    CpSegmentHeader header;
    uint32_t count;
    int64_t size;

    if (!file || !cp_file_read(file, &header, sizeof(header), 0, NULL) ||
        !cp_record_intact(&header, sizeof(header)) ||
        le32_to_cpu(header.number) != number) {
        return;
    }
    count = MIN(le32_to_cpu(header.durable), CP_SEGMENT_CHUNKS);
    size = cp_file_size(file, NULL);
    if (!cp_file_read(file, entries, count * sizeof(*entries),
                      CP_ENTRY_OFFSET(0), NULL)) {
        return;
    }
    for (uint32_t i = 0; i < count; i++) {
        if ((int64_t)le32_to_cpu(entries[i].offset) +
            le16_to_cpu(entries[i].size) <= size) {
            cp_index_insert(app->index, entries[i].hash, cp_ref(number, i));
        }
    }
}

static bool load_index(CpAppender *app, Error **errp)
{
    g_auto(GStrv) names = cp_dir_list(app->store, CP_SEGMENT_DIR, errp);
    g_autofree CpChunkEntry *entries = g_new(CpChunkEntry, CP_SEGMENT_CHUNKS);

    if (!names) {
        return false;
    }
    app->index = cp_index_new();
    for (char **name = names; *name; name++) {
        unsigned number;

        if (qemu_strtoui(*name, NULL, 16, &number) == 0 && number) {
            index_segment(app, number, entries);
            app->tail.segment = MAX(app->tail.segment, number);
        }
    }
    return true;
}

/* Start writing the batch that was being filled, and take the other. */
static bool submit(CpAppender *app, Error **errp)
{
    Batch *batch = app->filling;

    if (!cp_write_queue_wait(app->queue, errp)) {
        return false;
    }
    if (batch->chunks) {
        cp_write_queue_add(app->queue, app->file, batch->data, batch->bytes,
                           app->tail.end - batch->bytes);
        cp_write_queue_add(app->queue, app->file, batch->entries,
                           batch->chunks * sizeof(CpChunkEntry),
                           CP_ENTRY_OFFSET(app->tail.chunks - batch->chunks));
    }
    app->filling = app->writing;
    app->filling->chunks = app->filling->bytes = 0;
    app->writing = batch;
    return true;
}

static bool sync_segment(CpAppender *app, Error **errp)
{
    return submit(app, errp) && cp_write_queue_wait(app->queue, errp) &&
           cp_file_sync(app->file, errp);
}

static bool next_segment(CpAppender *app, Error **errp)
{
    ERRP_GUARD();

    if (app->file) {
        if (!sync_segment(app, errp)) {
            return false;
        }
        g_array_append_val(app->filled, app->tail.segment);
        g_clear_pointer(&app->file, cp_file_unref);
    }
    while (!app->file) {
        if (app->tail.segment == UINT32_MAX) {
            cp_store_damaged(app->store, errp, "no segment number is left");
            return false;
        }
        app->file = open_segment(app, ++app->tail.segment,
                                 O_WRONLY | O_CREAT | O_EXCL, errp);
        if (!app->file && errno != EEXIST) {
            return false;
        }
        g_clear_pointer(errp, error_free);
    }
    app->tail.chunks = 0;
    app->tail.end = CP_DATA_OFFSET;
    return true;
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

bool cp_appender_put(CpAppender *app, const void *data, size_t size,
                     CpRef *ref, Error **errp)
{
    CpHash hash = cp_store_hash(app->store, data, size);
    CpChunkEntry *entry;
    Batch *batch;

    assert(size > 0 && size <= CP_CHUNK_MAX);
    if (!app->index && !load_index(app, errp)) {
        return false;
    }
    *ref = cp_index_lookup(app->index, hash);
    if (*ref) {
        return true;
    }
    if (!make_room(app, size, errp)) {
        return false;
    }

    batch = app->filling;
    entry = &batch->entries[batch->chunks++];
    *entry = (CpChunkEntry) {
        .hash = hash,
        .offset = cpu_to_le32(app->tail.end),
    };
    cp_chunk_encode(data, size, batch->data + batch->bytes, entry);
    size = le16_to_cpu(entry->size);
    batch->bytes += size;
    app->tail.end += size;
    app->unsynced_bytes += size + sizeof(*entry);

    *ref = cp_ref(app->tail.segment, app->tail.chunks++);
    app->first_unsynced = app->first_unsynced ?: *ref;
    cp_index_insert(app->index, hash, *ref);
    return true;
}

/* Offer chunks to later appenders.  If this is lost, they store them again. */
static void publish(CpAppender *app, uint32_t number, uint32_t chunks)
{
    g_autoptr(CpFile) file = open_segment(app, number, O_WRONLY, NULL);
    CpSegmentHeader header = {
        .number = cpu_to_le32(number),
        .durable = cpu_to_le32(chunks),
    };

    memcpy(header.magic, CP_SEGMENT_MAGIC, sizeof(header.magic));
    cp_record_seal(&header, sizeof(header));
    if (file) {
        cp_file_write(file, &header, sizeof(header), 0, NULL);
    }
}

static void forget_unsynced(CpAppender *app)
{
    g_array_set_size(app->filled, 0);
    app->first_unsynced = 0;
    app->unsynced_bytes = 0;
}

int64_t cp_appender_sync(CpAppender *app, Error **errp)
{
    int64_t bytes = app->unsynced_bytes;

    if (!bytes) {
        return 0;
    }
    if (!sync_segment(app, errp) ||
        (app->tail.segment != app->synced.segment &&
         !cp_dir_sync(app->store, CP_SEGMENT_DIR, errp))) {
        return -1;
    }
    for (unsigned i = 0; i < app->filled->len; i++) {
        publish(app, g_array_index(app->filled, uint32_t, i),
                CP_SEGMENT_CHUNKS);
    }
    publish(app, app->tail.segment, app->tail.chunks);
    app->synced = app->tail;
    forget_unsynced(app);
    return bytes;
}

static void cut_segment(CpAppender *app, uint32_t number)
{
    if (number == app->synced.segment) {
        g_autoptr(CpFile) file = open_segment(app, number, O_WRONLY, NULL);

        if (file) {
            cp_file_truncate(file, app->synced.end, NULL);
        }
    } else {
        g_autofree char *name = cp_segment_name(number);

        cp_dir_remove(app->store, name);
    }
}

void cp_appender_rollback(CpAppender *app)
{
    cp_write_queue_wait(app->queue, NULL);
    if (!app->first_unsynced) {
        return;
    }

    /* Our segment numbers only grow, and are above all that we indexed. */
    cp_index_forget_from(app->index, app->first_unsynced);
    for (unsigned i = 0; i < app->filled->len; i++) {
        cut_segment(app, g_array_index(app->filled, uint32_t, i));
    }
    /* After a failed sync, what a file will hold is unknown: leave it. */
    if (app->file) {
        cut_segment(app, app->tail.segment);
        g_clear_pointer(&app->file, cp_file_unref);
    }
    app->filling->chunks = app->filling->bytes = 0;
    forget_unsynced(app);
}
