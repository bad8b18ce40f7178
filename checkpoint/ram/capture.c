/*
 * Capturing RAM
 *
 * A pass copies the dirty pages to the staging area at the speed of memcpy,
 * so the guest dirties few meanwhile, and the next pass is shorter.  They are
 * compressed only after the pause.  A set too large to stage, such as the
 * first checkpoint's, streams straight into the store instead, and what the
 * guest dirtied in that time is staged.  Passes leave out the hot pages.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/accel/kvm/slots.h"
#include "cp/checkpoint/engine/capture.h"
#include "cp/target/target.h"
#include "qapi/error.h"
#include "qemu/bitmap.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "system/runstate.h"
#include "trace/trace-cp.h"
#include "capture.h"
#include "lazy.h"
#include "ram.h"
#include "regions.h"

/* This many pages are always worth staging. */
#define STAGE_PAGES (128 * MiB / CP_BLOCK_SIZE)
/* Room kept ready for the pause. */
#define SPARE_PAGES (8 * MiB / CP_BLOCK_SIZE)
/* Each page takes no more than this in bitmaps and tables. */
#define TABLE_BYTES 12
/* vCPUs that fault wait while KVM rearms pages, so do that in pieces. */
#define REARM_PAGES 512
#define BATCH_PAGES 32768
/* Pages that the pause copies stay dirty, so more than this many get a pass. */
#define NO_PASS_PAGES 64

/* Guesses, until a pass of TIMED_PAGES or more has given a measurement. */
#define COPY_NS 1000
#define ALLOCATE_NS 2000
#define TIMED_PAGES 256

typedef struct Block {
    const CpRamBlock *ram;
    CpMap *map;
    unsigned long *todo; /* taken from the log, not yet copied */
    unsigned long *hot; /* those of @todo that wait for the pause */
    unsigned long *done; /* copied at least once */
    unsigned long *excluded; /* taken from the log, and saved as zeros */
} Block;

/* Some pages of a block, in ascending order */
typedef struct Batch {
    Block *block;
    size_t count;
    uint32_t pages[BATCH_PAGES];
    CpPageCopy copies[BATCH_PAGES];
    CpPut puts[BATCH_PAGES];
} Batch;

/* What one checkpoint of a session leaves to the next */
typedef struct RamSession {
    CpStaging *staging;
    ThreadPool *copier;
    Batch batch;
    CpHotPages *last_seen;
    uint64_t staged_last_time;
    uint32_t staged_uid; /* the checkpoint whose pages are still staged */
    int64_t staged_id;
    int64_t copy_ns;
} RamSession;

typedef struct RamCapture {
    CpCapture *cap;
    RamSession *rs;
    GPtrArray *ram;
    Block *blocks;
    CpHotPages *seen;
    uint64_t todo; /* bits in the blocks' @todo */
    uint64_t hot;
    uint64_t excluded;
    uint64_t streamed; /* by the last pass that did so */
    int threads; /* that may copy at once */
    bool measured;
    bool frozen;
    bool out_of_memory;
} RamCapture;

typedef bool CopyFunc(RamCapture *rc);

static void ram_session_free(void *state)
{
    g_autofree RamSession *rs = state;

    cp_ram_log_stop();
    cp_staging_free(rs->staging);
    g_clear_pointer(&rs->copier, thread_pool_free);
    g_clear_pointer(&rs->last_seen, cp_hot_free);
}

static uint64_t page_limit(GPtrArray *ram)
{
    uint64_t limit = 0;

    FOR_EACH_POINTER(CpRamBlock, r, ram) {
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
    /* The first needs a worker too, and room to stage a few pages. */
    return cp_room_for(cp_session_get("ram")
                       ? 0 : page_limit(ram) * TABLE_BYTES +
                             2 * SPARE_PAGES * CP_BLOCK_SIZE,
                       !cp_session(), errp) &&
           cp_lazy_check(errp);
}

/* Leave room for a quarter more than last time. */
static void clear_staging(RamSession *rs)
{
    rs->staged_uid = 0;
    cp_staging_clear(rs->staging, rs->staged_last_time +
                                  rs->staged_last_time / 4 + SPARE_PAGES);
}

const void *cp_ram_staged_copy(const CpManifest *manifest, uint64_t page)
{
    RamSession *rs = cp_session_get("ram");

    if (rs->staged_uid != manifest->uid || rs->staged_id != manifest->id) {
        return NULL;
    }
    cp_staging_set_limit(rs->staging, page + 1);
    return cp_staging_get(rs->staging, page);
}

static void *ram_prepare(CpCapture *cap, Error **errp)
{
    g_autoptr(GPtrArray) ram = cp_ram_blocks();
    RamSession *rs = cp_session_get("ram");
    RamCapture *rc;

    if (!cp_ram_log_start(errp)) {
        return NULL;
    }
    if (!rs) {
        rs = cp_session_set("ram", g_new0(RamSession, 1), ram_session_free);
        rs->staging = cp_staging_new();
        rs->copier = cp_copier_new();
        rs->copy_ns = COPY_NS;
    }
    if (rs->staged_uid) {
        clear_staging(rs);
    }
    cp_staging_set_limit(rs->staging, page_limit(ram));

    rc = g_new0(RamCapture, 1);
    rc->cap = cap;
    rc->rs = rs;
    rc->seen = cp_hot_new(page_limit(ram));
    rc->streamed = UINT64_MAX;
    rc->threads = cp_vm_spare_cores();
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
            .hot = bitmap_new(r->pages),
            .done = bitmap_new(r->pages),
            .excluded = bitmap_new(r->pages),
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

/* They stay dirty: the guest may include them again, or roll back. */
static void give_back_excluded(RamCapture *rc)
{
    for (unsigned i = 0; rc->excluded && i < rc->ram->len; i++) {
        cp_ram_log_give(rc->blocks[i].ram, rc->blocks[i].excluded);
        bitmap_zero(rc->blocks[i].excluded, rc->blocks[i].ram->pages);
    }
    rc->excluded = 0;
}

static void take_dirty(RamCapture *rc)
{
    give_back_excluded(rc);
    cp_ram_log_sync();
    for (Block *b = rc->blocks; b < rc->blocks + rc->ram->len; b++) {
        rc->todo += cp_ram_log_take(b->ram, b->todo);
        rc->excluded += cp_regions_move_excluded(b->ram, b->todo, b->excluded);
    }
    rc->todo -= rc->excluded;
    rc->hot = MIN(rc->hot, rc->todo);
    cp_ram_log_rearm_tcg(rc->ram);
}

static void choose_hot(RamCapture *rc)
{
    Block *end = rc->blocks + rc->ram->len;
    uint64_t predicted = 0, allowed;

    for (Block *b = rc->blocks; b < end; b++) {
        predicted += cp_hot_predict(rc->rs->last_seen, b->ram, b->todo,
                                    UINT64_MAX, NULL);
    }
    allowed = cp_hot_allowance(predicted, rc->rs->copy_ns,
                               rc->cap->max_pause_us, rc->cap->interval_us);
    for (Block *b = rc->blocks; b < end && rc->hot < allowed; b++) {
        rc->hot += cp_hot_predict(rc->rs->last_seen, b->ram, b->todo,
                                  allowed - rc->hot, b->hot);
    }
}

static int64_t ram_measure(void *opaque)
{
    RamCapture *rc = opaque;
    bool first = !rc->measured;
    uint64_t missing, cold_ns, hot_us;

    take_dirty(rc);
    rc->measured = true;
    if (cp_lazy_pending()) {
        return CP_MUST_COPY_AHEAD;
    }
    if (first && cp_kvm_rearms_by_page()) {
        if (runstate_is_running() && rc->cap->base) {
            choose_hot(rc);
        }
        if (rc->todo - rc->hot > NO_PASS_PAGES) {
            return CP_MUST_COPY_AHEAD;
        }
    }

    missing = rc->todo - MIN(rc->todo, cp_staging_room(rc->rs->staging));
    cold_ns = (rc->todo - rc->hot) * rc->rs->copy_ns + missing * ALLOCATE_NS;
    hot_us = MIN(rc->hot * rc->rs->copy_ns / SCALE_US,
                 rc->cap->max_pause_us * CP_HOT_SHARE_PERCENT / 100);
    /*
     * No pass makes the hot pages fewer.  They count half, so that by
     * themselves they stay below the half of max-pause that ends the passes.
     */
    return cold_ns / SCALE_US + hot_us / 2;
}

static bool stage_batch(RamCapture *rc)
{
    Batch *batch = &rc->rs->batch;
    const CpRamBlock *ram = batch->block->ram;
    bool unprotected = rc->frozen && cp_kvm_rearms_by_page();
    CpHole hole = {};

    for (size_t i = 0; i < batch->count; i++) {
        uint64_t page = batch->pages[i];

        batch->copies[i] = (CpPageCopy) {
            .to = cp_staging_place(rc->rs->staging, ram->first + page),
            /* A hot page is no hole, and asking would lengthen the pause. */
            .from = test_bit(page, batch->block->hot)
                    ? ram->host + page * CP_BLOCK_SIZE
                    : cp_ram_peek(ram, page, &hole),
        };
        if (!batch->copies[i].to) {
            rc->out_of_memory = true;
            return false;
        }
        if (unprotected) {
            set_bit(ram->first + page, rc->seen->unprotected);
        }
    }
    cp_copier_run(rc->rs->copier, batch->copies, batch->count, rc->threads);
    return true;
}

static bool stream_batch(RamCapture *rc)
{
    Batch *batch = &rc->rs->batch;
    Block *block = batch->block;
    CpHole hole = {};

    for (size_t i = 0; i < batch->count; i++) {
        batch->puts[i] = (CpPut) {
            batch->pages[i], cp_ram_peek(block->ram, batch->pages[i], &hole)
        };
    }
    cp_writer_put_many(rc->cap->writer, block->map, batch->puts, batch->count);
    return !cp_writer_failed(rc->cap->writer);
}

/* Move at most @most pages from *@page on into the batch, as done. */
static bool next_batch(RamCapture *rc, Block *block, uint64_t *page,
                       size_t most)
{
    Batch *batch = &rc->rs->batch;

    batch->block = block;
    batch->count = 0;
    while (batch->count + BITS_PER_LONG <= most) {
        uint64_t at = find_next_bit(block->todo, block->ram->pages, *page);
        unsigned long word;

        if (at >= block->ram->pages) {
            break;
        }
        at = BIT_WORD(at);
        *page = (at + 1) * BITS_PER_LONG;
        word = block->todo[at] & (rc->frozen ? ~0UL : ~block->hot[at]);
        block->todo[at] &= ~word;
        block->done[at] |= word;
        for (; word; word &= word - 1) {
            batch->pages[batch->count++] = at * BITS_PER_LONG + ctzl(word);
        }
    }
    rc->todo -= batch->count;
    return batch->count;
}

static void copy_blocks(RamCapture *rc, CopyFunc *copy)
{
    size_t most = rc->threads > 1 || rc->frozen ? BATCH_PAGES : REARM_PAGES;
    Batch *batch = &rc->rs->batch;

    for (Block *b = rc->blocks; b < rc->blocks + rc->ram->len; b++) {
        for (uint64_t page = 0; next_batch(rc, b, &page, most);) {
            /* The pause leaves its pages unprotected: they are busy ones. */
            for (size_t i = 0; !rc->frozen && i < batch->count;
                 i += REARM_PAGES) {
                cp_kvm_rearm(b->ram->first, batch->pages + i,
                             MIN(batch->count - i, REARM_PAGES));
            }
            if (!copy(rc)) {
                return;
            }
        }
    }
}

static void pass_job(void *opaque)
{
    RamCapture *rc = opaque;
    RamSession *rs = rc->rs;
    uint64_t cold = rc->todo - rc->hot;
    /* Stream an unusually large set, for as long as each pass halves it. */
    bool stream = cold > MAX(STAGE_PAGES, 2 * rs->staged_last_time) &&
                  cold < rc->streamed / 2 && !cp_staging_count(rs->staging);
    int64_t start;

    /* Letting a lazy load finish is quicker than faulting each page in. */
    cp_lazy_wait();
    if (stream) {
        start = get_clock();
        rc->streamed = cold;
        cp_writer_expect(rc->cap->writer, cold);
        copy_blocks(rc, stream_batch);
    } else {
        /* Later passes mostly copy the same pages again. */
        if (!cp_staging_count(rs->staging)) {
            cp_staging_reserve(rs->staging, cold);
        }
        start = get_clock();
        copy_blocks(rc, stage_batch);
        if (cold >= TIMED_PAGES) {
            rs->copy_ns = (rs->copy_ns + (get_clock() - start) / cold) / 2;
        }
    }
    trace_cp_ram_pass(cold, stream, (get_clock() - start) / SCALE_US);
    cp_staging_reserve(rs->staging, rc->hot + SPARE_PAGES);
}

static bool check_memory(RamCapture *rc, Error **errp)
{
    if (rc->out_of_memory) {
        error_setg(errp, "The host has no memory for copies of %" PRIu64
                   " changed pages; free some, or use a shorter interval",
                   rc->todo + rc->rs->batch.count +
                   cp_staging_count(rc->rs->staging));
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

    cp_breakpoints_lift();
    take_dirty(rc);
    trace_cp_ram_freeze(rc->todo, rc->hot);
    rc->cap->machine->persistent = cp_regions_describe();
    rc->cap->machine->has_persistent = rc->cap->machine->persistent;
    rc->frozen = true;
    rc->threads = g_get_num_processors();
    copy_blocks(rc, stage_batch);
    cp_breakpoints_plant(false);
    return check_memory(rc, errp) && cp_lazy_check(errp);
}

static void store_excluded(RamCapture *rc, Block *block)
{
    uint64_t pages = block->ram->pages, end = 0;

    for (uint64_t page = find_first_bit(block->excluded, pages); page < pages;
         page = find_next_bit(block->excluded, pages, end)) {
        end = find_next_zero_bit(block->excluded, pages, page);
        cp_writer_fill(rc->cap->writer, block->map, page, end - page,
                       CP_REF_ZERO);
        bitmap_clear(block->done, page, end - page);
    }
}

/* Store some of the staged pages from *@page on, and move that past them. */
static void store_some(RamCapture *rc, Block *block, uint64_t *page)
{
    RamSession *rs = rc->rs;
    uint64_t first = block->ram->first, pages = block->ram->pages;
    CpPut *puts = rs->batch.puts;
    size_t count = 0;

    for (*page = find_next_bit(block->done, pages, *page);
         *page < pages && count < CP_PUTS_AT_ONCE;
         *page = find_next_bit(block->done, pages, *page + 1)) {
        const void *copy = cp_staging_get(rs->staging, first + *page);

        if (copy) {
            puts[count++] = (CpPut) { *page, copy };
        } else {
            rc->cap->manifest->dirty_pages++;
        }
    }
    cp_writer_put_many(rc->cap->writer, block->map, puts, count);
    for (CpPut *put = puts; put < puts + count; put++) {
        uint64_t number = first + put->block;

        if (put->changed) {
            set_bit(number, rc->seen->changed);
        }
        rc->cap->manifest->dirty_pages +=
            put->changed || !cp_hot_unprotected(rs->last_seen, number);
    }
}

/* In the order of addresses, so that a load finds neighbours side by side. */
static void store_job(void *opaque)
{
    RamCapture *rc = opaque;

    cp_writer_expect(rc->cap->writer, cp_staging_count(rc->rs->staging));
    for (Block *b = rc->blocks; b < rc->blocks + rc->ram->len; b++) {
        if (rc->excluded) {
            store_excluded(rc, b);
        }
        for (uint64_t page = 0; page < b->ram->pages;) {
            store_some(rc, b, &page);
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
    RamSession *rs = rc->rs;
    bool as_staged = !rc->excluded;

    give_back_excluded(rc);
    for (unsigned i = 0; i < rc->ram->len; i++) {
        Block *block = &rc->blocks[i];

        if (!committed) {
            cp_ram_log_give(block->ram, block->todo);
            cp_ram_log_give(block->ram, block->done);
        }
        g_free(block->todo);
        g_free(block->hot);
        g_free(block->done);
        g_free(block->excluded);
    }
    g_clear_pointer(&rs->last_seen, cp_hot_free);
    rs->last_seen = rc->seen;
    rs->staged_last_time = cp_staging_count(rs->staging);
    if (committed && as_staged && rs->staged_last_time <= CP_FEW_PAGES) {
        rs->staged_uid = rc->cap->manifest->uid;
        rs->staged_id = rc->cap->manifest->id;
    } else {
        clear_staging(rs);
    }
    g_ptr_array_unref(rc->ram);
    g_free(rc->blocks);
    g_free(rc);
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
};
