/*
 * Capturing RAM
 *
 * A pass copies the dirty pages to the staging area at the speed of memcpy,
 * so the guest dirties few meanwhile, and the next pass is shorter.  They are
 * compressed only after the pause.  A set too large to stage, such as the
 * first checkpoint's, streams straight into the store instead, and what the
 * guest dirtied in that time is staged.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/capture.h"
#include "checkpoint/limits.h"
#include "checkpoint/ram.h"
#include "checkpoint/stage.h"
#include "qapi/error.h"
#include "qemu/bitmap.h"
#include "qemu/cutils.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "trace/trace-cp.h"

/* This many pages are always worth staging. */
#define STAGE_PAGES (128 * MiB / CP_BLOCK_SIZE)
/* Room kept ready for the pause. */
#define SPARE_PAGES (8 * MiB / CP_BLOCK_SIZE)
/* vCPUs that fault wait while KVM rearms pages, so do that in pieces. */
#define REARM_PAGES 512

/* Guesses, until a pass of TIMED_PAGES or more has given a measurement. */
#define COPY_NS 1000
#define FAULT_NS 2000
#define TIMED_PAGES 256

typedef struct Block {
    const CpRamBlock *ram;
    CpMap *map;
    unsigned long *todo; /* taken from the log, not yet copied */
    unsigned long *done; /* copied at least once */
} Block;

typedef struct RamCapture {
    CpCapture *cap;
    GPtrArray *ram;
    Block *blocks;
    uint64_t todo; /* bits in the blocks' @todo */
    uint64_t streamed; /* by the last pass that did so */
    bool out_of_memory;
} RamCapture;

typedef bool CopyFunc(RamCapture *rc, Block *block, uint64_t page);

/* Kept from one checkpoint to the next */
static CpStage *stage;
static uint64_t staged_last_time;
static int64_t copy_ns = COPY_NS;

static uint64_t page_limit(GPtrArray *ram)
{
    uint64_t limit = 0;

    for (unsigned i = 0; i < ram->len; i++) {
        CpRamBlock *r = ram->pdata[i];

        limit = MAX(limit, r->first + r->pages);
    }
    return limit;
}

static bool ram_check(Error **errp)
{
    g_autoptr(GPtrArray) ram = cp_ram_blocks();

    if (page_limit(ram) > CP_RAM_LIMIT / CP_BLOCK_SIZE) {
        error_setg(errp, "Checkpoints are limited to %" PRId64 " TiB of RAM "
                   "and ROM together; start with less", CP_RAM_LIMIT / TiB);
        return false;
    }
    return true;
}

static void *ram_prepare(CpCapture *cap, Error **errp)
{
    g_autoptr(GPtrArray) ram = cp_ram_blocks();
    RamCapture *rc;

    if (!cp_ram_log_start(errp)) {
        return NULL;
    }
    stage = stage ?: cp_stage_new();
    cp_stage_set_limit(stage, page_limit(ram));

    rc = g_new0(RamCapture, 1);
    rc->cap = cap;
    rc->streamed = UINT64_MAX;
    rc->blocks = g_new(Block, ram->len);
    for (unsigned i = 0; i < ram->len; i++) {
        CpRamBlock *r = ram->pdata[i];
        CpMapRoot empty = { .size = r->pages * CP_BLOCK_SIZE };
        const CpMapRoot *base = cp_capture_base(cap, r->map_name, empty.size);

        rc->blocks[i] = (Block) {
            .ram = r,
            .map = cp_writer_map(cap->writer, r->map_name,
                                 base ? *base : empty),
            .todo = bitmap_new(r->pages),
            .done = bitmap_new(r->pages),
        };
        if (!base) {
            cp_ram_log_give(r, NULL);
        }
    }
    rc->ram = g_steal_pointer(&ram);
    return rc;
}

static bool ram_outdated(void *opaque)
{
    RamCapture *rc = opaque;

    return cp_ram_blocks_changed(rc->ram);
}

static void take_dirty(RamCapture *rc)
{
    cp_ram_log_sync();
    rc->todo = 0;
    for (unsigned i = 0; i < rc->ram->len; i++) {
        Block *block = &rc->blocks[i];

        cp_ram_log_take(block->ram, block->todo);
        rc->todo += bitmap_count_one(block->todo, block->ram->pages);
    }
    cp_ram_log_rearm_tcg(rc->ram);
}

static int64_t ram_measure(void *opaque)
{
    RamCapture *rc = opaque;
    uint64_t faults;

    take_dirty(rc);
    faults = rc->todo - MIN(rc->todo, cp_stage_room(stage));
    return (rc->todo * copy_ns + faults * FAULT_NS) / SCALE_US;
}

static bool stage_page(RamCapture *rc, Block *block, uint64_t page)
{
    rc->out_of_memory = !cp_stage_put(stage, block->ram->first + page,
                                      block->ram->host + page * CP_BLOCK_SIZE);
    return !rc->out_of_memory;
}

static bool stream_page(RamCapture *rc, Block *block, uint64_t page)
{
    uint8_t copy[CP_BLOCK_SIZE];

    /* The guest must not change a page between hashing and compressing. */
    memcpy(copy, block->ram->host + page * CP_BLOCK_SIZE, CP_BLOCK_SIZE);
    cp_writer_put(rc->cap->writer, block->map, page, copy);
    return !cp_writer_failed(rc->cap->writer);
}

/* Rearm, then copy, about @piece of the block's pending pages at a time. */
static bool copy_block(RamCapture *rc, Block *block, CopyFunc *copy,
                       uint64_t piece)
{
    uint64_t pages = block->ram->pages;
    uint64_t page = find_first_bit(block->todo, pages);

    bitmap_or(block->done, block->done, block->todo, pages);
    while (page < pages) {
        uint64_t start = QEMU_ALIGN_DOWN(page, BITS_PER_LONG);
        uint64_t end = start;

        for (uint64_t n = 0; n < piece && end < pages; end += BITS_PER_LONG) {
            n += ctpopl(block->todo[BIT_WORD(end)]);
        }
        end = MIN(end, pages);
        cp_ram_log_rearm_kvm(block->ram, start, end - start);

        for (; page < end; page = find_next_bit(block->todo, pages, page + 1)) {
            if (!copy(rc, block, page)) {
                return false;
            }
        }
    }
    bitmap_zero(block->todo, pages);
    return true;
}

static void copy_blocks(RamCapture *rc, CopyFunc *copy, uint64_t piece)
{
    for (unsigned i = 0; i < rc->ram->len; i++) {
        if (!copy_block(rc, &rc->blocks[i], copy, piece)) {
            return;
        }
    }
}

static void pass_job(void *opaque)
{
    RamCapture *rc = opaque;
    bool stream = rc->todo > MAX(STAGE_PAGES, 2 * staged_last_time) &&
                  rc->todo < rc->streamed / 2 && !cp_stage_count(stage);
    int64_t start;

    if (stream) {
        start = get_clock();
        rc->streamed = rc->todo;
        cp_writer_expect(rc->cap->writer, rc->todo);
        copy_blocks(rc, stream_page, REARM_PAGES);
    } else {
        /* Later passes mostly copy the same pages again. */
        if (!cp_stage_count(stage)) {
            cp_stage_reserve(stage, rc->todo);
        }
        start = get_clock();
        copy_blocks(rc, stage_page, REARM_PAGES);
        if (rc->todo >= TIMED_PAGES) {
            copy_ns = (copy_ns + (get_clock() - start) / rc->todo) / 2;
        }
    }
    trace_cp_ram_pass(rc->todo, stream, (get_clock() - start) / SCALE_US);
    cp_stage_reserve(stage, SPARE_PAGES);
}

static bool check_memory(RamCapture *rc, Error **errp)
{
    if (rc->out_of_memory) {
        error_setg(errp, "The host has no memory for copies of %" PRIu64
                   " changed pages; free some, or use a shorter interval",
                   rc->todo);
    }
    return !rc->out_of_memory;
}

static bool coroutine_fn ram_copy_ahead(void *opaque, Error **errp)
{
    RamCapture *rc = opaque;

    cp_worker_co_run(rc->cap->worker, pass_job, rc);
    return check_memory(rc, errp);
}

static bool ram_freeze(void *opaque, Error **errp)
{
    RamCapture *rc = opaque;

    take_dirty(rc);
    trace_cp_ram_freeze(rc->todo);
    copy_blocks(rc, stage_page, UINT64_MAX);
    return check_memory(rc, errp);
}

/* In the order of addresses, so that a load finds neighbours side by side. */
static void store_job(void *opaque)
{
    RamCapture *rc = opaque;

    cp_writer_expect(rc->cap->writer, cp_stage_count(stage));
    for (unsigned i = 0; i < rc->ram->len; i++) {
        Block *block = &rc->blocks[i];
        uint64_t pages = block->ram->pages;

        for (uint64_t page = find_first_bit(block->done, pages); page < pages;
             page = find_next_bit(block->done, pages, page + 1)) {
            const void *copy = cp_stage_get(stage, block->ram->first + page);

            if (copy) {
                cp_writer_put(rc->cap->writer, block->map, page, copy);
            }
            rc->cap->manifest->dirty_pages++;
        }
    }
}

static bool coroutine_fn ram_finish(void *opaque, Error **errp)
{
    RamCapture *rc = opaque;

    cp_worker_submit(rc->cap->worker, store_job, rc, 0);
    return true;
}

static void ram_end(void *opaque, bool committed)
{
    RamCapture *rc = opaque;

    for (unsigned i = 0; i < rc->ram->len; i++) {
        Block *block = &rc->blocks[i];

        if (!committed) {
            cp_ram_log_give(block->ram, block->todo);
            cp_ram_log_give(block->ram, block->done);
        }
        g_free(block->todo);
        g_free(block->done);
    }
    staged_last_time = cp_stage_count(stage);
    cp_stage_clear(stage, staged_last_time + staged_last_time / 4 +
                          SPARE_PAGES);
    g_ptr_array_unref(rc->ram);
    g_free(rc->blocks);
    g_free(rc);
}

static void ram_stop(void)
{
    cp_ram_log_stop();
    g_clear_pointer(&stage, cp_stage_free);
    staged_last_time = 0;
}

const CpCaptureOps cp_capture_ram = {
    .check = ram_check,
    .prepare = ram_prepare,
    .outdated = ram_outdated,
    .measure = ram_measure,
    .copy_ahead = ram_copy_ahead,
    .freeze = ram_freeze,
    .finish = ram_finish,
    .end = ram_end,
    .stop = ram_stop,
};
