/*
 * Gathering a segment's chunks into large writes
 *
 * One batch is filled while earlier ones are being written.  Most go to the
 * page cache, where the next checkpoint finds the sources of its deltas.  Those
 * whose chunks are all marked as uncached are written directly if possible.
 *
 * A direct write is of whole pages.  So it leaves out the batch's last, partial
 * page, and each batch starts with a copy of that page of the one before.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bswap.h"
#include "qemu/madvise.h"
#include "qemu/memalign.h"
#include "qemu/units.h"
#include "internal.h"

#define PAGE 4096
#define HUGE_PAGE (2 * MiB)
#define BATCH_CHUNKS 2048
#define CACHED_BYTES (1 * MiB)
/* Contiguous memory makes a much cheaper request to the disk. */
#define DIRECT_BYTES HUGE_PAGE
/* So much is written directly before a chunk for the cache joins its batch. */
#define LEAST_DIRECT_BYTES (256 * KiB)
/* So many direct ones keep the writer going while a sync holds up the disk. */
#define MAX_QUEUED (CP_RING_WRITES / 2)

typedef struct Batch {
    uint32_t first; /* ordinal */
    uint32_t chunks;
    uint32_t offset; /* of @data in the file */
    uint32_t bytes;
    bool uncached; /* as all its chunks are */
    CpWrite entries_write;
    CpWrite data_write;
    uint8_t *data;
    CpChunkEntry entries[BATCH_CHUNKS];
} Batch;

struct CpBatches {
    CpRing *ring;
    CpOutput *out;
    Batch *filling;
    GQueue queued; /* being written, the oldest first; all direct, or one */
    GQueue spare;
    uint32_t written; /* so many chunks can be read */
};

static Batch *batch_new(void)
{
    Batch *batch = g_new0(Batch, 1);

    batch->data = qemu_memalign(HUGE_PAGE, DIRECT_BYTES);
    qemu_madvise(batch->data, DIRECT_BYTES, QEMU_MADV_HUGEPAGE);
    return batch;
}

static void batch_free(void *opaque)
{
    Batch *batch = opaque;

    qemu_vfree(batch->data);
    g_free(batch);
}

CpBatches *cp_batches_new(CpRing *ring)
{
    CpBatches *b = g_new0(CpBatches, 1);

    b->ring = ring;
    b->filling = batch_new();
    return b;
}

void cp_batches_free(CpBatches *b)
{
    assert(!b->queued.length);
    g_queue_clear_full(&b->spare, batch_free);
    batch_free(b->filling);
    g_free(b);
}

static void begin_batch(Batch *batch, uint32_t first, uint32_t offset)
{
    batch->first = first;
    batch->offset = offset;
    batch->chunks = batch->bytes = 0;
    batch->uncached = true;
}

void cp_batches_begin(CpBatches *b, CpOutput *out)
{
    assert(!b->queued.length);
    b->out = out;
    b->written = 0;
    begin_batch(b->filling, 0, CP_ENTRY_OFFSET(CP_SEGMENT_CHUNKS));
}

static bool finish_oldest(CpBatches *b, Error **errp)
{
    Batch *batch = g_queue_pop_head(&b->queued);
    uint32_t end = batch->offset + batch->data_write.size;
    uint32_t whole = batch->chunks;

    g_queue_push_head(&b->spare, batch);
    if (!cp_ring_finish_write(b->ring, &batch->data_write, errp)) {
        cp_ring_finish_write(b->ring, &batch->entries_write, NULL);
        return false;
    }
    if (!cp_ring_finish_write(b->ring, &batch->entries_write, errp)) {
        return false;
    }
    while (whole && le32_to_cpu(batch->entries[whole - 1].offset) +
                    le16_to_cpu(batch->entries[whole - 1].size) > end) {
        whole--;
    }
    b->written = whole ? batch->first + whole : b->written;
    qatomic_store_release(&b->out->written, end);
    return true;
}

/* Finish those that are done, and more until at most @most are left. */
static bool finish_some(CpBatches *b, unsigned most, Error **errp)
{
    Batch *oldest;

    while ((oldest = g_queue_peek_head(&b->queued)) &&
           (b->queued.length > most ||
            cp_ring_has_written(b->ring, &oldest->data_write))) {
        if (!finish_oldest(b, errp)) {
            return false;
        }
    }
    return true;
}

/* Before HUGE_PAGE, a huge page of the cache could be dirty from the table. */
static bool may_go_direct(CpBatches *b)
{
    return b->filling->uncached && b->out->direct &&
           b->filling->offset >= HUGE_PAGE &&
           QEMU_IS_ALIGNED(b->filling->offset, PAGE);
}

/* Queue the batch that was being filled, and take another. */
static bool submit(CpBatches *b, bool in_background, Error **errp)
{
    Batch *batch = b->filling, *newest = g_queue_peek_tail(&b->queued);
    bool direct = in_background && may_go_direct(b);
    uint32_t end = batch->offset + batch->bytes;
    uint32_t partial = MIN(end % PAGE, batch->bytes);

    if (!finish_some(b, direct && newest && newest->data_write.direct
                        ? MAX_QUEUED - 1 : 0, errp)) {
        return false;
    }
    batch->data_write = (CpWrite) {
        .file = b->out->file,
        .direct = direct ? b->out->direct : NULL,
        .buf = batch->data,
        .size = batch->bytes - (direct ? partial : 0),
        .offset = batch->offset,
    };
    batch->entries_write = (CpWrite) {
        .file = b->out->file,
        .buf = (uint8_t *)batch->entries,
        .size = batch->chunks * sizeof(CpChunkEntry),
        .offset = CP_ENTRY_OFFSET(batch->first),
    };
    if (in_background) {
        cp_ring_start_write(b->ring, &batch->entries_write);
        cp_ring_start_write(b->ring, &batch->data_write);
    }
    g_queue_push_tail(&b->queued, batch);

    b->filling = g_queue_pop_head(&b->spare) ?: batch_new();
    begin_batch(b->filling, batch->first + batch->chunks, end - partial);
    memcpy(b->filling->data, batch->data + batch->bytes - partial, partial);
    b->filling->bytes = partial;
    return true;
}

void *cp_batches_add(CpBatches *b, const CpChunkEntry *entry, bool uncached,
                     Error **errp)
{
    size_t size = le16_to_cpu(entry->size);
    size_t room = !may_go_direct(b) ? CACHED_BYTES :
                  uncached ? DIRECT_BYTES : LEAST_DIRECT_BYTES;
    Batch *batch;

    if ((b->filling->chunks == BATCH_CHUNKS ||
         b->filling->bytes + size > room) && !submit(b, true, errp)) {
        return NULL;
    }
    batch = b->filling;
    assert(le32_to_cpu(entry->offset) == batch->offset + batch->bytes);
    batch->entries[batch->chunks++] = *entry;
    batch->uncached &= uncached;
    batch->bytes += size;
    return batch->data + batch->bytes - size;
}

uint32_t cp_batches_written(CpBatches *b)
{
    return b->written;
}

bool cp_batches_write_out(CpBatches *b, Error **errp)
{
    /* A batch that has to complete a direct write always has a chunk. */
    return (!b->filling->chunks || submit(b, false, errp)) &&
           finish_some(b, 0, errp);
}

void cp_batches_drop(CpBatches *b)
{
    while (b->queued.length) {
        finish_oldest(b, NULL);
    }
    b->filling->chunks = 0;
}
