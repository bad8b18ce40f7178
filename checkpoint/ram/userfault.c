/*
 * Bringing pages in through userfaultfd
 *
 * One thread serves faults.  The fillers first fetch the pages that changed
 * just after and just before the checkpoint, which are the best guess at the
 * working set, and then all the rest.  Pages of zeros they leave out.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <poll.h>
#include <sys/ioctl.h>
#include "cp/checkpoint/engine/worker.h"
#include "qapi/error.h"
#include "qemu/bitmap.h"
#include "qemu/event_notifier.h"
#include "qemu/thread.h"
#include "qemu/userfaultfd.h"
#include "trace/trace-cp.h"
#include "lazy.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* since Linux 6.1 */
#endif

#define MAX_FILLERS 8
#define BATCH_PAGES 64
#define READ_AHEAD_GROWTH 4

typedef struct Area {
    const CpRamBlock *ram;
    CpMapRoot root;
    CpMap *fault_map; /* for the fault thread alone */
    unsigned long *done; /* atomic: brought in, or discarded */
    unsigned long *has_data; /* atomic: the units that are not all zeros */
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

    QemuThread fault_thread;
    QemuThread filler_threads[MAX_FILLERS];
    bool filling;
    QemuEvent all_wanted;
    EventNotifier wake; /* tells the fault thread to end */
    GRWLock lock; /* shared to place pages, exclusive to skip some */

    /* Atomic */
    bool failed;
    bool cancelled;
    bool guessed; /* a filler has taken on the working set */
    int fillers_left;
};

/* One thread's pages on their way into an area, in ascending order */
typedef struct Batch {
    CpPager *pager;
    Area *area;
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

static uintptr_t address(Area *area, uint64_t page)
{
    return (uintptr_t)area->ram->host + page * CP_BLOCK_SIZE;
}

/* Another thread may already have placed any of these pages. */
static bool place_run(Batch *batch, size_t at, size_t end, Error **errp)
{
    while (at < end) {
        struct uffdio_copy copy = {
            .dst = address(batch->area, batch->pages[at]),
            .src = (uintptr_t)batch->data[at],
            .len = (end - at) * CP_BLOCK_SIZE,
        };
        int err = ioctl(batch->pager->uffd, UFFDIO_COPY, &copy) ? errno : 0;
        size_t placed = err == EEXIST ? 1 : MAX(copy.copy, 0) / CP_BLOCK_SIZE;

        if (err && err != EEXIST && err != EAGAIN) {
            error_setg_errno(errp, err, "the host has refused a page");
            return false;
        }
        bitmap_set_atomic(batch->area->done, batch->pages[at], placed);
        at += placed;
    }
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

/* Faults */

/* If @page is still missing after a fetch, it is zeros or was discarded. */
static bool place_zeros(Batch *batch, uint64_t page, Error **errp)
{
    struct uffdio_zeropage zero = { .range.start = address(batch->area, page) };
    uint64_t run;
    CpRef ref;

    if (!cp_map_lookup(batch->area->fault_map, page, &ref, &run, errp)) {
        return false;
    }
    run = MIN(MIN(run, UNIT_PAGES), batch->area->ram->pages - page);
    zero.range.len = run * CP_BLOCK_SIZE;
    if (ioctl(batch->pager->uffd, UFFDIO_ZEROPAGE, &zero) && errno != EEXIST &&
        errno != EAGAIN) {
        error_setg_errno(errp, errno, "the host has refused a page");
        return false;
    }
    zero.range.len = CP_BLOCK_SIZE;
    ioctl(batch->pager->uffd, UFFDIO_WAKE, &zero.range);
    return true;
}

typedef struct Faults {
    Batch batch;
    /* Reading ahead pays only where the guest goes through memory in order. */
    uintptr_t expected;
    uint64_t window;
} Faults;

static bool serve_fault(Faults *f, uintptr_t at, Error **errp)
{
    CpPager *pager = f->batch.pager;

    FOR_EACH_AREA(a, pager) {
        uint64_t page = (at - address(a, 0)) / CP_BLOCK_SIZE;

        if (page >= a->ram->pages) {
            continue;
        }
        f->batch.area = a;
        f->window = at == f->expected
                    ? MIN(READ_AHEAD_GROWTH * f->window, BATCH_PAGES) : 1;
        f->expected = address(a, page + f->window);
        return fetch(&f->batch, a->fault_map, page, f->window, errp) &&
               place_zeros(&f->batch, page, errp);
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
}

/* Make huge pages of userfaultfd's small ones, which would slow the guest. */
static void collapse(CpPager *pager, Area *area)
{
    uint64_t units = area->ram->pages / UNIT_PAGES;

    for (uint64_t unit = 0; unit < units && going(pager); unit++) {
        if (test_bit(unit, area->has_data)) {
            madvise((void *)address(area, unit * UNIT_PAGES),
                    UNIT_PAGES * CP_BLOCK_SIZE, MADV_COLLAPSE);
        }
    }
}

static void *fault_thread(void *opaque)
{
    CpPager *pager = opaque;

    serve_faults(pager);
    /* This also wakes whoever waits for a page. */
    FOR_EACH_AREA(a, pager) {
        uffd_unregister_memory(pager->uffd, a->ram->host, a->root.size);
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

static bool add_changed(void *opaque, uint64_t page, uint64_t count, CpRef ours,
                        CpRef theirs, Error **errp)
{
    Batch *batch = opaque;

    return going(batch->pager) && add(batch, page, ours, errp);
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
        if (root) {
            cp_map_diff(pager->store, a->root, *root, add_changed, batch, NULL);
            flush(batch, NULL);
        }
    }
}

static void *filler_thread(void *opaque)
{
    g_autofree Batch *batch = g_new0(Batch, 1);
    CpPager *pager = opaque;
    Error *err = NULL;

    batch->pager = pager;
    if (!qatomic_xchg(&pager->guessed, true)) {
        fetch_changes(batch, pager->manifest->id + 1);
        fetch_changes(batch, pager->manifest->parent);
        trace_cp_pager_step("prefetched");
    }
    qemu_event_wait(&pager->all_wanted);
    FOR_EACH_AREA(a, pager) {
        g_autoptr(CpMap) map = cp_map_open(pager->store, a->root);

        batch->area = a;
        while (going(pager)) {
            uint64_t page = qatomic_fetch_inc(&a->next_unit) * UNIT_PAGES;

            if (page >= a->ram->pages) {
                break;
            }
            if (!fetch(batch, map, page, UNIT_PAGES, &err)) {
                fail(pager, g_steal_pointer(&err));
            }
        }
    }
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
        }
    }
    g_rw_lock_writer_unlock(&pager->lock);
}

static int open_userfaultfd(GPtrArray *blocks, Error **errp)
{
    int uffd = uffd_open(O_CLOEXEC | O_NONBLOCK);
    bool ok = uffd >= 0 &&
              !ioctl(uffd, UFFDIO_API, &(struct uffdio_api) { UFFD_API });

    for (unsigned i = 0; ok && i < blocks->len; i++) {
        CpRamBlock *ram = blocks->pdata[i];

        ok = !ioctl(uffd, UFFDIO_REGISTER, &(struct uffdio_register) {
            .range = { (uintptr_t)ram->host, ram->pages * CP_BLOCK_SIZE },
            .mode = UFFDIO_REGISTER_MODE_MISSING,
        });
    }
    if (!ok) {
        error_setg_errno(errp, errno, "the host denies userfaultfd");
        if (uffd >= 0) {
            close(uffd);
        }
        return -1;
    }
    return uffd;
}

CpPager *cp_pager_new(CpStore *store, CpManifest *manifest, GPtrArray *blocks,
                      int fillers, const CpPagerOps *ops, Error **errp)
{
    g_autofree CpPager *pager = g_new0(CpPager, 1);

    /* One thread serves the faults, and at least one fills. */
    if (!cp_room_for(0, 2, errp)) {
        return NULL;
    }
    fillers = MAX(1, cp_room_threads(MIN(fillers, MAX_FILLERS) + 1) - 1);
    if (event_notifier_init(&pager->wake, false) < 0) {
        error_setg_errno(errp, errno, "the host denies an eventfd");
        return NULL;
    }
    pager->uffd = open_userfaultfd(blocks, errp);
    if (pager->uffd < 0) {
        event_notifier_cleanup(&pager->wake);
        return NULL;
    }
    pager->store = cp_store_ref(store);
    pager->manifest = cp_manifest_ref(manifest);
    pager->ops = ops;
    pager->blocks = g_ptr_array_ref(blocks);
    pager->areas = g_new0(Area, blocks->len);
    pager->fillers = pager->fillers_left = fillers;
    qemu_event_init(&pager->all_wanted, false);
    g_rw_lock_init(&pager->lock);
    FOR_EACH_AREA(a, pager) {
        a->ram = blocks->pdata[a - pager->areas];
        a->root = *cp_manifest_map(manifest, a->ram->map_name, &error_abort);
        a->fault_map = cp_map_open(store, a->root);
        a->done = bitmap_new(a->ram->pages);
        a->has_data = bitmap_new(DIV_ROUND_UP(a->ram->pages, UNIT_PAGES));
    }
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
    }
    g_free(pager->areas);
    g_ptr_array_unref(pager->blocks);
    qemu_event_destroy(&pager->all_wanted);
    g_rw_lock_clear(&pager->lock);
    event_notifier_cleanup(&pager->wake);
    close(pager->uffd);
    cp_manifest_unref(pager->manifest);
    cp_store_unref(pager->store);
    g_free(pager);
}
