/*
 * The threads that bring in the pages of a lazy load
 *
 * One thread serves faults, and the fillers go through all of RAM.  Both leave
 * out the units that are all zeros.
 *
 * A whole unit costs about as much as 30 faults for single pages, and it can
 * become a huge page only while it has no small one.  So unless there is much
 * RAM, a fault fetches its whole unit.  Whatever the guest then touches, the
 * load does the work of an eager one, only in another order.
 *
 * Unless there is little RAM, a filler starts with the pages that changed just
 * after and just before the checkpoint, which are the best guess at the working
 * set.  The units that have such pages come in as small pages.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <poll.h>
#include "cp/checkpoint/engine/vm.h"
#include "cp/checkpoint/engine/worker.h"
#include "qapi/error.h"
#include "qemu/bitmap.h"
#include "qemu/cutils.h"
#include "qemu/event_notifier.h"
#include "qemu/lockable.h"
#include "qemu/thread.h"
#include "qemu/userfaultfd.h"
#include "trace/trace-cp.h"
#include "lazy.h"
#include "userfault.h"

#define MAX_FILLERS 16
#define BATCH_PAGES 64
#define READ_AHEAD_GROWTH 4
/*
 * In units with data, for each core.  Loading so many takes about as long as
 * 20,000 single pages do: if they are guessed, and if each takes a fault.
 */
#define LITTLE_RAM 256
#define MUCH_RAM 1024
#define SAMPLES 64
/* A fault waits this long for a filler that has begun with its unit. */
#define PATIENCE_MS 20

enum {
    UNIT_EMPTY,
    UNIT_CLAIMED, /* one thread is fetching all of it */
    UNIT_TOUCHED, /* what it still lacks must come as small pages */
};

typedef struct Area {
    const CpRamBlock *ram;
    CpMapRoot root;
    bool takes_spares;
    CpMap *fault_map; /* for the fault thread alone */
    unsigned long *done; /* atomic: brought in, or discarded */
    unsigned long *has_data; /* atomic: the units that are not all zeros */
    uint8_t *units; /* atomic: UNIT_EMPTY and so on */
    uint64_t next_unit; /* atomic */
} Area;

struct CpPager {
    /* Constant */
    CpStore *store;
    CpManifest *manifest;
    const CpPagerOps *ops;
    GPtrArray *blocks;
    Area *areas;
    int uffd;
    int fillers;
    bool by_units; /* a fault in an empty unit fetches all of it */

    QemuThread fault_thread;
    QemuThread filler_threads[MAX_FILLERS];
    bool filling;
    QemuEvent all_wanted;
    EventNotifier wake; /* tells the fault thread to end */
    GRWLock lock; /* shared to place pages, exclusive to skip some */
    QemuMutex claim_lock;
    QemuCond claim_ended;

    /* Atomic */
    bool failed;
    bool cancelled;
    bool to_guess; /* a filler is yet to take on the working set */
    int fillers_left;
};

/* One thread's pages on their way into an area, in ascending order */
typedef struct Batch {
    CpPager *pager;
    Area *area;
    CpSpare spare;
    size_t count;
    uint64_t pages[BATCH_PAGES];
    CpRef refs[BATCH_PAGES];
    uint8_t data[BATCH_PAGES][CP_BLOCK_SIZE];
} Batch;

#define FOR_EACH_AREA(a, pager) \
    for (Area *a = (pager)->areas; a < (pager)->areas + (pager)->blocks->len; \
         a++)

static bool going(CpPager *pager)
{
    return !qatomic_read(&pager->failed) && !qatomic_read(&pager->cancelled);
}

static void fail(CpPager *pager, Error *err)
{
    if (qatomic_xchg(&pager->failed, true)) {
        error_free(err);
    } else {
        pager->ops->failed(err);
        event_notifier_set(&pager->wake);
    }
}

static bool is_done(Area *area, uint64_t page)
{
    return qatomic_load_acquire(&area->done[BIT_WORD(page)]) & BIT_MASK(page);
}

static uint8_t *address(Area *area, uint64_t page)
{
    return area->ram->host + page * CP_BLOCK_SIZE;
}

static bool place_run(Batch *batch, size_t at, size_t end, Error **errp)
{
    uint64_t page = batch->pages[at];

    if (!cp_uffd_copy(batch->pager->uffd, address(batch->area, page),
                      batch->data[at], end - at, errp)) {
        return false;
    }
    bitmap_set_atomic(batch->area->done, page, end - at);
    return true;
}

static bool flush(Batch *batch, Error **errp)
{
    size_t count = batch->count;
    bool ok = cp_store_read_blocks(batch->pager->store, batch->refs, count,
                                   batch->data, errp);

    g_rw_lock_reader_lock(&batch->pager->lock);
    for (size_t at = 0, end; ok && at < count; at = MAX(end, at + 1)) {
        for (end = at; end < count &&
                       batch->pages[end] == batch->pages[at] + (end - at) &&
                       !is_done(batch->area, batch->pages[end]); end++) {
            continue;
        }
        ok = place_run(batch, at, end, errp);
    }
    g_rw_lock_reader_unlock(&batch->pager->lock);
    batch->count = 0;
    return ok;
}

static bool add(Batch *batch, uint64_t page, CpRef ref, Error **errp)
{
    if (ref != CP_REF_ZERO && !is_done(batch->area, page)) {
        batch->pages[batch->count] = page;
        batch->refs[batch->count++] = ref;
    }
    return batch->count < BATCH_PAGES || flush(batch, errp);
}

static bool fetch(Batch *batch, CpMap *map, uint64_t page, uint64_t count,
                  Error **errp)
{
    uint64_t end = MIN(page + count, batch->area->ram->pages);

    for (uint64_t run; page < end; page += run) {
        CpRef ref;

        if (!cp_map_lookup(map, page, &ref, &run, errp) ||
            !add(batch, page, ref, errp)) {
            return false;
        }
        if (ref != CP_REF_ZERO &&
            !test_bit(page / UNIT_PAGES, batch->area->has_data)) {
            set_bit_atomic(page / UNIT_PAGES, batch->area->has_data);
        }
    }
    return flush(batch, errp);
}

/* Whole units */

static bool move_in(Batch *batch, uint64_t unit)
{
    CpPager *pager = batch->pager;
    Area *area = batch->area;
    bool moved;

    g_rw_lock_reader_lock(&pager->lock);
    moved = qatomic_read(&area->units[unit]) == UNIT_CLAIMED &&
            cp_spare_move(&batch->spare, pager->uffd,
                          address(area, unit * UNIT_PAGES));
    g_rw_lock_reader_unlock(&pager->lock);
    if (moved) {
        bitmap_set_atomic(area->done, unit * UNIT_PAGES, UNIT_PAGES);
        set_bit_atomic(unit, area->has_data);
    }
    return moved;
}

/* As one huge page if possible, and else as small ones. */
static bool fetch_unit(Batch *batch, CpMap *map, uint64_t unit, Error **errp)
{
    uint64_t first = unit * UNIT_PAGES;
    uint64_t count = MIN(UNIT_PAGES, batch->area->ram->pages - first);
    CpRef refs[UNIT_PAGES];

    if (!cp_map_refs(map, first, count, refs, errp)) {
        return false;
    }
    if (buffer_is_zero(refs, count * sizeof(*refs))) {
        return true;
    }
    if (batch->area->takes_spares && count == UNIT_PAGES &&
        cp_spare_prepare(&batch->spare) &&
        cp_store_read_sparse(batch->pager->store, refs, count,
                             batch->spare.page, NULL) &&
        move_in(batch, unit)) {
        return true;
    }
    cp_spare_release(&batch->spare);
    return fetch(batch, map, first, count, errp);
}

static bool claim(Area *area, uint64_t unit)
{
    return qatomic_cmpxchg(&area->units[unit], UNIT_EMPTY, UNIT_CLAIMED) ==
           UNIT_EMPTY;
}

static bool fetch_claimed(Batch *batch, CpMap *map, uint64_t unit, Error **errp)
{
    bool ok = fetch_unit(batch, map, unit, errp);

    QEMU_LOCK_GUARD(&batch->pager->claim_lock);
    qatomic_set(&batch->area->units[unit], UNIT_TOUCHED);
    qemu_cond_signal(&batch->pager->claim_ended);
    return ok;
}

/* Before a fault gives @unit a small page, let a filler finish its huge one. */
static void touch(CpPager *pager, Area *area, uint64_t unit)
{
    int64_t deadline = g_get_monotonic_time() + PATIENCE_MS * 1000;

    QEMU_LOCK_GUARD(&pager->claim_lock);
    while (qatomic_read(&area->units[unit]) == UNIT_CLAIMED &&
           g_get_monotonic_time() < deadline) {
        qemu_cond_timedwait(&pager->claim_ended, &pager->claim_lock,
                            PATIENCE_MS);
    }
    qatomic_set(&area->units[unit], UNIT_TOUCHED);
}

/* Faults */

/* If @page is still missing after a fetch, it is zeros or was discarded. */
static bool place_zeros(Batch *batch, uint64_t page, Error **errp)
{
    uint64_t run;
    CpRef ref;

    if (!cp_map_lookup(batch->area->fault_map, page, &ref, &run, errp)) {
        return false;
    }
    run = MIN(MIN(run, UNIT_PAGES), batch->area->ram->pages - page);
    return cp_uffd_zero(batch->pager->uffd, address(batch->area, page), run,
                        errp);
}

typedef struct Faults {
    Batch batch;
    /* Reading ahead pays only where the guest goes through memory in order. */
    const uint8_t *expected;
    uint64_t window;
} Faults;

static bool fetch_for_fault(Faults *f, Area *a, uint64_t page, Error **errp)
{
    uint64_t unit = page / UNIT_PAGES, end = (unit + 1) * UNIT_PAGES;
    bool in_order = address(a, page) == f->expected;

    f->batch.area = a;
    f->window = in_order ? MIN(READ_AHEAD_GROWTH * f->window, BATCH_PAGES) : 1;
    if ((f->batch.pager->by_units || f->window == BATCH_PAGES) &&
        claim(a, unit)) {
        f->expected = address(a, end);
        return fetch_claimed(&f->batch, a->fault_map, unit, errp);
    }
    touch(f->batch.pager, a, unit);
    end = MIN(end, page + f->window);
    f->expected = address(a, end);
    return fetch(&f->batch, a->fault_map, page, end - page, errp);
}

static bool serve_fault(Faults *f, uintptr_t at, Error **errp)
{
    FOR_EACH_AREA(a, f->batch.pager) {
        uint64_t page = (at - (uintptr_t)a->ram->host) / CP_BLOCK_SIZE;

        if (page < a->ram->pages) {
            return fetch_for_fault(f, a, page, errp) &&
                   place_zeros(&f->batch, page, errp);
        }
    }
    return true;
}

static void serve_faults(CpPager *pager)
{
    g_autofree Faults *f = g_new0(Faults, 1);
    struct pollfd fds[] = {
        { pager->uffd, POLLIN },
        { event_notifier_get_fd(&pager->wake), POLLIN },
    };
    struct uffd_msg msg;
    Error *err = NULL;

    f->batch.pager = pager;
    while (poll(fds, ARRAY_SIZE(fds), -1) < 0 || !fds[1].revents) {
        if (read(pager->uffd, &msg, sizeof(msg)) == sizeof(msg) &&
            !serve_fault(f, msg.arg.pagefault.address, &err)) {
            fail(pager, g_steal_pointer(&err));
        }
    }
    cp_spare_release(&f->batch.spare);
}

/* Make huge pages of userfaultfd's small ones, which would slow the guest. */
static void collapse(CpPager *pager, Area *area)
{
    uint64_t units = area->ram->pages / UNIT_PAGES;

    for (uint64_t unit = 0; unit < units && going(pager); unit++) {
        if (test_bit(unit, area->has_data)) {
            cp_unit_collapse(address(area, unit * UNIT_PAGES));
        }
    }
}

static void *fault_thread(void *opaque)
{
    CpPager *pager = opaque;

    serve_faults(pager);
    FOR_EACH_AREA(a, pager) {
        cp_uffd_release(pager->uffd, a->ram);
    }
    trace_cp_pager_step("released");
    pager->ops->released();
    FOR_EACH_AREA(a, pager) {
        collapse(pager, a);
    }
    trace_cp_pager_step("collapsed");
    pager->ops->ended();
    return NULL;
}

/* Filling */

static bool touch_changed(void *opaque, uint64_t page, uint64_t count,
                          CpRef ours, CpRef theirs, Error **errp)
{
    Batch *batch = opaque;

    if (ours != CP_REF_ZERO) {
        qatomic_cmpxchg(&batch->area->units[page / UNIT_PAGES], UNIT_EMPTY,
                        UNIT_TOUCHED);
    }
    return going(batch->pager);
}

static bool add_changed(void *opaque, uint64_t page, uint64_t count, CpRef ours,
                        CpRef theirs, Error **errp)
{
    return touch_changed(opaque, page, count, ours, theirs, errp) &&
           add(opaque, page, ours, errp);
}

/* Any error that matters will show again when all pages are fetched. */
static void fetch_changes(Batch *batch, int64_t id)
{
    CpPager *pager = batch->pager;
    const CpManifest *ours = pager->manifest;
    g_autoptr(CpManifest) whole = cp_store_get(pager->store, id, NULL);
    g_autoptr(CpManifest) other = whole
        ? cp_member_view(whole, ours->member, NULL) : NULL;

    if (!other || (id != ours->parent && other->parent != ours->id)) {
        return;
    }
    FOR_EACH_AREA(a, pager) {
        const CpMapRoot *root = cp_manifest_map(other, a->ram->map_name, NULL);

        batch->area = a;
        /* Or faults would fetch these units whole before we got to them. */
        if (root && pager->by_units) {
            cp_map_diff(pager->store, a->root, *root, touch_changed, batch,
                        NULL);
        }
        if (root) {
            cp_map_diff(pager->store, a->root, *root, add_changed, batch, NULL);
            flush(batch, NULL);
        }
    }
}

static bool fill_unit(Batch *batch, CpMap *map, uint64_t unit, Error **errp)
{
    if (claim(batch->area, unit)) {
        return fetch_claimed(batch, map, unit, errp);
    }
    /* The fault thread finishes what it has claimed, even once told to end. */
    return qatomic_read(&batch->area->units[unit]) == UNIT_CLAIMED ||
           fetch(batch, map, unit * UNIT_PAGES, UNIT_PAGES, errp);
}

static void *filler_thread(void *opaque)
{
    g_autofree Batch *batch = g_new0(Batch, 1);
    CpPager *pager = opaque;
    Error *err = NULL;

    batch->pager = pager;
    if (qatomic_xchg(&pager->to_guess, false)) {
        fetch_changes(batch, pager->manifest->id + 1);
        fetch_changes(batch, pager->manifest->parent);
        trace_cp_pager_step("prefetched");
    }
    qemu_event_wait(&pager->all_wanted);
    FOR_EACH_AREA(a, pager) {
        g_autoptr(CpMap) map = cp_map_open(pager->store, a->root);

        batch->area = a;
        while (going(pager)) {
            uint64_t unit = qatomic_fetch_inc(&a->next_unit);

            if (unit * UNIT_PAGES >= a->ram->pages) {
                break;
            }
            if (!fill_unit(batch, map, unit, &err)) {
                fail(pager, g_steal_pointer(&err));
            }
        }
    }
    cp_spare_release(&batch->spare);
    if (qatomic_dec_fetch(&pager->fillers_left) == 0 && going(pager)) {
        event_notifier_set(&pager->wake);
    }
    return NULL;
}

void cp_pager_fill(CpPager *pager)
{
    pager->filling = true;
    for (int i = 0; i < pager->fillers; i++) {
        qemu_thread_create(&pager->filler_threads[i], "cp-fill", filler_thread,
                           pager, QEMU_THREAD_JOINABLE);
    }
}

void cp_pager_want_all(CpPager *pager)
{
    qemu_event_set(&pager->all_wanted);
}

void cp_pager_skip(CpPager *pager, RAMBlock *rb, uint64_t page, uint64_t count)
{
    g_rw_lock_writer_lock(&pager->lock);
    FOR_EACH_AREA(a, pager) {
        if (a->ram->rb == rb) {
            bitmap_set_atomic(a->done, page, count);
            for (uint64_t unit = page / UNIT_PAGES;
                 unit * UNIT_PAGES < page + count; unit++) {
                qatomic_set(&a->units[unit], UNIT_TOUCHED);
            }
        }
    }
    g_rw_lock_writer_unlock(&pager->lock);
}

/* Any error will show again when all pages are fetched. */
static uint64_t estimate_units_with_data(CpPager *pager, uint64_t units)
{
    uint64_t step = DIV_ROUND_UP(units, SAMPLES), found = 0;

    FOR_EACH_AREA(a, pager) {
        for (uint64_t page = step / 2 * UNIT_PAGES; page < a->ram->pages;
             page += step * UNIT_PAGES) {
            uint64_t run;
            CpRef ref;

            found += !cp_map_lookup(a->fault_map, page, &ref, &run, NULL) ||
                     ref != CP_REF_ZERO;
        }
    }
    return found * step;
}

static void choose_method(CpPager *pager, bool sparing)
{
    int cores = MIN(cp_host_cores(), MAX_FILLERS), fillers;
    uint64_t units = 0;

    FOR_EACH_AREA(a, pager) {
        units += a->ram->pages / UNIT_PAGES;
    }
    if (!sparing && units > cores * LITTLE_RAM) {
        units = estimate_units_with_data(pager, units);
    }
    pager->to_guess = sparing || units > cores * LITTLE_RAM;
    pager->by_units = !sparing && units <= cores * MUCH_RAM;

    /* vCPUs that wait in turn for whole units leave their cores idle. */
    fillers = pager->by_units ? cores - 1 : MIN(cp_vm_spare_cores(), cores);
    pager->fillers = MAX(1, cp_room_threads(fillers + 1) - 1);
    pager->fillers_left = pager->fillers;
}

CpPager *cp_pager_new(CpStore *store, CpManifest *manifest, GPtrArray *blocks,
                      bool sparing, const CpPagerOps *ops, Error **errp)
{
    g_autofree CpPager *pager = g_new0(CpPager, 1);

    /* One thread serves the faults, and at least one fills. */
    if (!cp_room_for(0, 2, errp)) {
        return NULL;
    }
    if (event_notifier_init(&pager->wake, false) < 0) {
        error_setg_errno(errp, errno, "the host denies an eventfd");
        return NULL;
    }
    pager->uffd = cp_uffd_open(blocks, errp);
    if (pager->uffd < 0) {
        event_notifier_cleanup(&pager->wake);
        return NULL;
    }
    pager->store = cp_store_ref(store);
    pager->manifest = cp_manifest_ref(manifest);
    pager->ops = ops;
    pager->blocks = g_ptr_array_ref(blocks);
    pager->areas = g_new0(Area, blocks->len);
    qemu_event_init(&pager->all_wanted, false);
    g_rw_lock_init(&pager->lock);
    qemu_mutex_init(&pager->claim_lock);
    qemu_cond_init(&pager->claim_ended);
    FOR_EACH_AREA(a, pager) {
        a->ram = blocks->pdata[a - pager->areas];
        a->root = *cp_manifest_map(manifest, a->ram->map_name, &error_abort);
        a->fault_map = cp_map_open(store, a->root);
        a->done = bitmap_new(a->ram->pages);
        a->has_data = bitmap_new(DIV_ROUND_UP(a->ram->pages, UNIT_PAGES));
        a->units = g_malloc0(DIV_ROUND_UP(a->ram->pages, UNIT_PAGES));
        a->takes_spares = cp_spare_suits(a->ram);
    }
    choose_method(pager, sparing);
    qemu_thread_create(&pager->fault_thread, "cp-faults", fault_thread, pager,
                       QEMU_THREAD_JOINABLE);
    return g_steal_pointer(&pager);
}

void cp_pager_free(CpPager *pager)
{
    qatomic_set(&pager->cancelled, true);
    cp_pager_want_all(pager);
    for (int i = 0; pager->filling && i < pager->fillers; i++) {
        qemu_thread_join(&pager->filler_threads[i]);
    }
    event_notifier_set(&pager->wake);
    qemu_thread_join(&pager->fault_thread);

    FOR_EACH_AREA(a, pager) {
        cp_map_free(a->fault_map);
        g_free(a->done);
        g_free(a->has_data);
        g_free(a->units);
    }
    g_free(pager->areas);
    g_ptr_array_unref(pager->blocks);
    qemu_event_destroy(&pager->all_wanted);
    g_rw_lock_clear(&pager->lock);
    qemu_mutex_destroy(&pager->claim_lock);
    qemu_cond_destroy(&pager->claim_ended);
    event_notifier_cleanup(&pager->wake);
    close(pager->uffd);
    cp_manifest_unref(pager->manifest);
    cp_store_unref(pager->store);
    g_free(pager);
}
