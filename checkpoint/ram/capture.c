/*
 * Saving RAM
 *
 * Passes copy the dirty pages while the guest runs, all but the hot ones.  The
 * pause copies what is left, and only after it are the copies compressed.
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
#include "lazy.h"
#include "passes.h"
#include "regions.h"

/* Each page takes no more than this in bitmaps and tables. */
#define TABLE_BYTES 12
/* The staging area takes at most this much of the size of RAM. */
#define STAGE_PERCENT 18
/* Pages that the pause copies stay dirty, so more than this many get a pass. */
#define NO_PASS_PAGES 64
/* Guesses: the first lasts until it has been measured. */
#define COPY_NS 1000
#define ALLOCATE_NS 2000

static void ram_session_free(void *state)
{
    g_autofree RamSession *rs = state;

    cp_ram_log_stop(CP_LOG_SESSION);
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

    if (!cp_ram_log_start(CP_LOG_SESSION, errp)) {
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
    rc->streamed = rc->last_cold = UINT64_MAX;
    rc->share = 1;
    rc->threads = cp_vm_spare_cores();
    rc->blocks = g_new(Block, ram->len);
    for (unsigned i = 0; i < ram->len; i++) {
        CpRamBlock *r = ram->pdata[i];
        CpMapRoot empty = { .size = r->pages * CP_BLOCK_SIZE };
        const CpMapRoot *base = cp_capture_origin(cap, r->map_name, empty.size);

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
        rc->stage_limit += r->pages * STAGE_PERCENT / 100;
    }
    rc->stage_limit = MAX(rc->stage_limit, STAGE_PAGES);
    rc->ram = g_steal_pointer(&ram);
    return rc;
}

static bool ram_outdated(void *opaque)
{
    RamCapture *rc = opaque;

    return cp_ram_blocks_changed(rc->ram);
}

/* The pause has more threads than a pass, so it is timed by itself. */
static int64_t pause_copy_ns(RamSession *rs)
{
    return rs->pause_copy_ns ?: rs->copy_ns;
}

static void choose_hot(RamCapture *rc)
{
    Block *end = rc->blocks + rc->ram->len;
    CpHotCosts costs = {
        .copy_ns = pause_copy_ns(rc->rs),
        .fault_ns = rc->rs->fault_ns / cp_vm_cpus(),
        .interval_us = rc->cap->interval_us,
        .short_us = rc->cap->freeze_us,
        .long_us = rc->cap->longest_freeze_us,
        .most = rc->stage_limit / (rc->todo > rc->stage_limit ? 4 : 1),
    };
    uint64_t predicted = 0, allowed;

    cp_hot_look_back(rc->rs->last_seen, rc->todo, &costs);
    for (Block *b = rc->blocks; b < end; b++) {
        predicted += cp_hot_predict(rc->rs->last_seen, b->ram, b->todo,
                                    UINT64_MAX, NULL);
    }
    allowed = cp_hot_allowance(predicted, &costs);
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

    cp_ram_take_dirty(rc);
    rc->measured = true;
    if (cp_lazy_pending()) {
        return CP_MUST_COPY_AHEAD;
    }
    if (first && cp_kvm_rearms_by_page()) {
        if (runstate_is_running() && rc->cap->origin) {
            choose_hot(rc);
        }
        if (rc->todo - rc->hot > NO_PASS_PAGES) {
            return CP_MUST_COPY_AHEAD;
        }
    }
    if (cp_ram_must_stream(rc)) {
        return CP_MUST_COPY_AHEAD;
    }

    missing = rc->todo - MIN(rc->todo, cp_staging_room(rc->rs->staging));
    cold_ns = (rc->todo - rc->hot) * rc->rs->copy_ns + missing * ALLOCATE_NS;
    /* No pass makes the hot pages fewer, so they alone must not ask for one. */
    hot_us = MIN(rc->hot * pause_copy_ns(rc->rs) / SCALE_US,
                 rc->cap->freeze_us * CP_HOT_SHARE_PERCENT / 100);
    return cold_ns / SCALE_US + hot_us;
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

static void time_faults_job(void *rs)
{
    ((RamSession *)rs)->fault_ns = cp_kvm_fault_ns();
}

static bool coroutine_fn ram_copy_ahead(void *opaque, Error **errp)
{
    RamCapture *rc = opaque;

    if (!rc->rs->fault_ns && rc->cap->interval_us && cp_kvm_rearms_by_page() &&
        rc->cap->longest_freeze_us > rc->cap->freeze_us) {
        cp_worker_co_run(rc->cap->worker, time_faults_job, rc->rs);
    }
    cp_ram_pass(rc);
    return check_memory(rc, errp);
}

static bool ram_freeze(void *opaque, Error **errp)
{
    RamCapture *rc = opaque;

    cp_breakpoints_lift();
    cp_ram_take_dirty(rc);
    trace_cp_ram_freeze(rc->todo, rc->hot);
    rc->cap->machine->persistent = cp_regions_describe();
    rc->cap->machine->has_persistent = rc->cap->machine->persistent;
    rc->frozen = true;
    rc->threads = cp_host_cores();
    rc->cap->copied_us += cp_ram_stage(rc, &rc->rs->pause_copy_ns);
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

    cp_ram_give_back_excluded(rc);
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
    cp_hot_follow(rc->seen, rs->last_seen);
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
