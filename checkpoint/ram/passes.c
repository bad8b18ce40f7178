/*
 * Copying dirty pages: to the staging area, or straight into the store
 *
 * Staging goes at the speed of memcpy, so the guest dirties few pages
 * meanwhile, and the next pass is shorter.  A set too large to stage, such as
 * the first checkpoint's, streams into the store instead, and what the guest
 * dirtied in that time is staged.  A guest that would outrun either is
 * throttled, since the pause or the staging area would grow instead.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/accel/kvm/slots.h"
#include "cp/accel/throttle.h"
#include "qemu/bitmap.h"
#include "qemu/timer.h"
#include "trace/trace-cp.h"
#include "lazy.h"
#include "passes.h"
#include "regions.h"

/* vCPUs that fault wait while KVM rearms pages, so do that in pieces. */
#define REARM_PAGES 512
/* Copying fewer than this says little about the time that a page takes. */
#define TIMED_PAGES 256
/* Of the staging area, what the guest may dirty again while a pass streams */
#define REDIRTY_PERCENT 75
/* Such a pass looks at the dirty log this often, and more often in danger. */
#define COARSE_SLICES 16
#define FINE_SLICES 64
/* How much harder the guest is throttled after a pass that it kept up with */
#define THROTTLE_STEP 6
/* Copying that takes less than this is not worth it, whatever max-pause says */
#define LEAST_THROTTLED_US 250

/* How far a pass has got */
typedef struct Cursor {
    RamCapture *rc;
    Block *block;
    uint64_t page;
    uint64_t quota; /* it stops once it has copied this many more pages */
} Cursor;

typedef bool CopyFunc(RamCapture *rc);

void cp_ram_give_back_excluded(RamCapture *rc)
{
    for (unsigned i = 0; rc->excluded && i < rc->ram->len; i++) {
        cp_ram_log_give(rc->blocks[i].ram, rc->blocks[i].excluded);
        bitmap_zero(rc->blocks[i].excluded, rc->blocks[i].ram->pages);
    }
    rc->excluded = 0;
}

void cp_ram_take_dirty(RamCapture *rc)
{
    cp_ram_give_back_excluded(rc);
    cp_ram_log_sync();
    for (Block *b = rc->blocks; b < rc->blocks + rc->ram->len; b++) {
        rc->todo += cp_ram_log_take(b->ram, b->todo);
        rc->excluded += cp_regions_move_excluded(b->ram, b->todo, b->excluded);
    }
    rc->todo -= rc->excluded;
    rc->hot = MIN(rc->hot, rc->todo);
    cp_ram_log_rearm_tcg(rc->ram);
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
    const CpRamBlock *ram = batch->block->ram;
    size_t streamed = 0, staged = 0;
    CpHole hole = {};

    for (size_t i = 0; i < batch->count; i++) {
        uint32_t page = batch->pages[i];

        /* A staged copy is stored last, so it has to be the newest. */
        if (cp_staging_get(rc->rs->staging, ram->first + page)) {
            batch->pages[staged++] = page;
        } else {
            batch->puts[streamed++] =
                (CpPut) { page, cp_ram_peek(ram, page, &hole) };
        }
    }
    cp_writer_put_many(rc->cap->writer, batch->block->map, batch->puts,
                       streamed);
    /* Without a base, all pages are new, whether the guest is using them. */
    for (size_t i = 0; rc->cap->origin && i < streamed; i++) {
        if (batch->puts[i].changed) {
            set_bit(ram->first + batch->puts[i].block, rc->seen->changed);
        }
    }
    batch->count = staged;
    return stage_batch(rc) && !cp_writer_failed(rc->cap->writer);
}

/* Move at most @most pages from the cursor on into the batch, as done. */
static bool next_batch(Cursor *cursor, size_t most)
{
    RamCapture *rc = cursor->rc;
    Batch *batch = &rc->rs->batch;
    Block *block = cursor->block;

    batch->block = block;
    batch->count = 0;
    while (batch->count + BITS_PER_LONG <= most &&
           batch->count < cursor->quota) {
        uint64_t at = find_next_bit(block->todo, block->ram->pages,
                                    cursor->page);
        unsigned long word;

        if (at >= block->ram->pages) {
            break;
        }
        at = BIT_WORD(at);
        cursor->page = (at + 1) * BITS_PER_LONG;
        word = block->todo[at] & (rc->frozen ? ~0UL : ~block->hot[at]);
        block->todo[at] &= ~word;
        block->done[at] |= word;
        for (; word; word &= word - 1) {
            batch->pages[batch->count++] = at * BITS_PER_LONG + ctzl(word);
        }
    }
    rc->todo -= batch->count;
    cursor->quota -= MIN(cursor->quota, batch->count);
    return batch->count;
}

static bool at_end(const Cursor *cursor)
{
    return cursor->block == cursor->rc->blocks + cursor->rc->ram->len;
}

/* A failure leaves the cursor at the end. */
static void copy_pages(Cursor *cursor, CopyFunc *copy)
{
    RamCapture *rc = cursor->rc;
    size_t most = rc->threads > 1 || rc->frozen ? BATCH_PAGES : REARM_PAGES;
    Batch *batch = &rc->rs->batch;

    while (cursor->quota && !at_end(cursor)) {
        if (!next_batch(cursor, most)) {
            cursor->block++;
            cursor->page = 0;
            continue;
        }
        /* The pause leaves its pages unprotected: they are busy ones. */
        for (size_t i = 0; !rc->frozen && i < batch->count; i += REARM_PAGES) {
            cp_kvm_rearm(cursor->block->ram->first, batch->pages + i,
                         MIN(batch->count - i, REARM_PAGES));
        }
        if (!copy(rc)) {
            cursor->block = rc->blocks + rc->ram->len;
        }
    }
}

int64_t cp_ram_stage(RamCapture *rc, int64_t *page_ns)
{
    uint64_t before = rc->todo;
    int64_t ns = -get_clock();

    copy_pages(&(Cursor) { rc, rc->blocks, .quota = UINT64_MAX }, stage_batch);
    ns += get_clock();
    if (before - rc->todo >= TIMED_PAGES) {
        int64_t each = ns / (before - rc->todo);

        /* One pass that the host has held up must not count for much. */
        *page_ns = *page_ns ? (3 * *page_ns + MIN(each, 2 * *page_ns)) / 4
                            : each;
    }
    return ns / SCALE_US;
}

static void stage_job(void *opaque)
{
    RamCapture *rc = opaque;

    /* Later passes mostly copy the same pages again. */
    if (!cp_staging_count(rc->rs->staging)) {
        cp_staging_reserve(rc->rs->staging, rc->todo - rc->hot);
    }
    cp_ram_stage(rc, &rc->rs->copy_ns);
}

static void stream_job(void *opaque)
{
    Cursor *cursor = opaque;
    RamCapture *rc = cursor->rc;

    cp_writer_expect(rc->cap->writer, rc->todo - rc->hot);
    copy_pages(cursor, stream_batch);
}

/* The pages that have been dirtied since the cursor went past them */
static uint64_t count_behind(const Cursor *cursor)
{
    uint64_t count = 0;

    for (Block *b = cursor->rc->blocks; b <= cursor->block; b++) {
        uint64_t end = b < cursor->block ? b->ram->pages : cursor->page;

        for (uint64_t i = 0; i < BITS_TO_LONGS(end); i++) {
            count += ctpopl(b->todo[i] & ~b->hot[i]);
        }
    }
    return count;
}

static void set_share(RamCapture *rc, double share)
{
    rc->share = CLAMP(share, CP_LEAST_SHARE, 1);
    cp_throttle(rc->share, rc->cap->longest_freeze_us);
    trace_cp_ram_throttle(rc->share * 100);
}

static void find_dirty(void *rc)
{
    cp_ram_take_dirty(rc);
}

/*
 * The pages that the guest dirties behind the cursor have to fit in the staging
 * area, and they are stored twice.  So once they have taken half of their room,
 * the guest runs only as fast as makes the other half last to the end.
 */
static void coroutine_fn stream(RamCapture *rc)
{
    uint64_t taken = cp_staging_count(rc->rs->staging) + rc->hot;
    uint64_t most = rc->stage_limit * REDIRTY_PERCENT / 100;
    uint64_t room = most - MIN(taken, most - most / 8);
    uint64_t pages = rc->todo - rc->hot, behind = 0;
    Cursor cursor = { rc, rc->blocks };

    rc->streamed = pages;
    for (;;) {
        uint64_t slices = behind > room / 4 ? FINE_SLICES : COARSE_SLICES;
        uint64_t slice = MAX(pages / slices, CP_PUTS_AT_ONCE);
        uint64_t before = behind, ahead;
        double affordable;

        cursor.quota = cp_can_throttle() ? slice : UINT64_MAX;
        cp_worker_co_run(rc->cap->worker, stream_job, &cursor);
        if (at_end(&cursor) || rc->cap->cancelled) {
            return;
        }
        cp_co_call(find_dirty, rc);
        behind = count_behind(&cursor);
        ahead = rc->todo - MIN(rc->todo, rc->hot + behind);
        if (behind > room / 2 && ahead) {
            affordable = (double)(room - MIN(room, behind)) * slice / ahead;
            set_share(rc, rc->share * (behind > before
                ? MIN(affordable / (behind - before), 2) : 2));
        }
        if (rc->share < 1) {
            /* The guest is waiting for the writer. */
            cp_writer_set_deadline(rc->cap->writer, 0);
        }
    }
}

static uint64_t pages_to_stage(RamCapture *rc)
{
    CpStaging *staging = rc->rs->staging;
    uint64_t count = cp_staging_count(staging) + rc->todo;

    if (count <= rc->stage_limit || count == rc->todo) {
        return count;
    }
    for (Block *b = rc->blocks; b < rc->blocks + rc->ram->len; b++) {
        uint64_t pages = b->ram->pages;

        for (uint64_t page = find_first_bit(b->todo, pages); page < pages;
             page = find_next_bit(b->todo, pages, page + 1)) {
            count -= !!cp_staging_get(staging, b->ram->first + page);
        }
    }
    return count;
}

bool cp_ram_must_stream(RamCapture *rc)
{
    return pages_to_stage(rc) > rc->stage_limit + SPARE_PAGES &&
           rc->todo - rc->hot < rc->streamed / 2;
}

/* Letting a lazy load finish is quicker than faulting each page in. */
static void lazy_job(void *unused)
{
    cp_lazy_wait();
}

static void reserve_job(void *opaque)
{
    RamCapture *rc = opaque;

    cp_staging_reserve(rc->rs->staging, rc->hot + SPARE_PAGES);
}

void coroutine_fn cp_ram_pass(RamCapture *rc)
{
    uint64_t cold = rc->todo - rc->hot;
    /* It is not worth taking memory for a set that may not come again. */
    bool unusual = rc->last_cold == UINT64_MAX &&
                   cold > MAX(STAGE_PAGES, 2 * rc->rs->staged_last_time);
    bool streams = unusual || cp_ram_must_stream(rc);
    bool too_long = cold * rc->rs->copy_ns / SCALE_US >
                    MAX(rc->cap->longest_freeze_us, LEAST_THROTTLED_US);
    int64_t start = get_clock();

    if (cp_lazy_pending()) {
        cp_worker_co_run(rc->cap->worker, lazy_job, NULL);
    }
    set_share(rc, too_long && cold > rc->last_cold / 2
                  ? rc->share / THROTTLE_STEP : rc->share);
    rc->last_cold = cold;
    if (streams) {
        stream(rc);
        /* The guest has far less time to dirty pages in a pass that stages. */
        rc->share = MIN(rc->share * THROTTLE_STEP, 1);
    } else {
        cp_worker_submit(rc->cap->worker, stage_job, rc, 0);
    }
    cp_worker_co_run(rc->cap->worker, reserve_job, rc);
    cp_throttle(1, 0);
    trace_cp_ram_pass(cold, streams, (get_clock() - start) / SCALE_US);
}
