/*
 * Starting and ending a lazy load, and stopping the VM if it fails
 *
 * A page may prove unreadable when the load can no longer be reverted.  Whoever
 * waits for it then gets zeros, so the vCPUs are told to stop first, and the VM
 * may neither go on nor be saved until it is loaded anew or reset.  What its
 * devices have read by then reaches no disk, network or character device.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/exports.h"
#include "checkpoint/hooks.h"
#include "cp/checkpoint/engine/load.h"
#include "cp/checkpoint/engine/vm.h"
#include "hw/core/cpu.h"
#include "migration/misc.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/lockable.h"
#include "qemu/main-loop.h"
#include "system/runstate.h"
#include "lazy.h"
#include "origin.h"

static struct {
    QEMUBH *bh;
    QemuMutex lock;
    QemuCond released;

    /* Under @lock, for as long as there is a pager */
    CpPager *pager; /* changes only under the BQL too */
    bool pending;
    bool committed;
    bool ended;
    Error *err;

    /* Under the BQL */
    bool stopped; /* the VM has been stopped because of @err */
} lazy;

static void __attribute__((constructor)) init_lock(void)
{
    qemu_mutex_init(&lazy.lock);
    qemu_cond_init(&lazy.released);
}

static void pager_failed(Error *err)
{
    CPUState *cpu;

    QEMU_LOCK_GUARD(&lazy.lock);
    lazy.err = err;
    if (lazy.committed) {
        cpu_list_lock();
        CPU_FOREACH(cpu) {
            cpu_pause(cpu);
        }
        cpu_list_unlock();
    }
}

static void pager_released(void)
{
    QEMU_LOCK_GUARD(&lazy.lock);
    lazy.pending = false;
    qemu_cond_broadcast(&lazy.released);
}

static void pager_ended(void)
{
    QEMU_LOCK_GUARD(&lazy.lock);
    qatomic_set(&lazy.ended, true);
    qemu_bh_schedule(lazy.bh);
}

static void free_pager(void)
{
    CpPager *pager;

    WITH_QEMU_LOCK_GUARD(&lazy.lock) {
        pager = g_steal_pointer(&lazy.pager);
    }
    g_clear_pointer(&pager, cp_pager_free);
    lazy.ended = lazy.committed = false;
}

static void stop_vm(void)
{
    error_report("The VM has stopped, because part of its memory cannot be "
                 "loaded: %s; load another checkpoint",
                 error_get_pretty(lazy.err));
    if (runstate_is_live(runstate_get())) {
        vm_stop(RUN_STATE_PAUSED);
    }
    cp_runstate_force(RUN_STATE_INTERNAL_ERROR);
    cp_ram_origin_forget();
    lazy.stopped = true;
}

static void wait_and_reap(void)
{
    cp_lazy_wait();
    if (lazy.pager) {
        free_pager();
        if (lazy.err) {
            stop_vm();
        }
    }
}

static void end_bh(void *unused)
{
    if (qatomic_read(&lazy.ended)) {
        wait_and_reap();
    }
}

/* Migration has uses of its own for userfaultfd, and must not send zeros. */
static int migration_begins(NotifierWithReturn *notifier, void *data,
                            Error **errp)
{
    PrecopyNotifyData *event = data;

    if (event->reason != PRECOPY_NOTIFY_SETUP) {
        return 0;
    }
    cp_lazy_wait();
    return cp_lazy_check(errp) ? 0 : -EIO;
}

static bool bars_output(const struct iovec *iov, int iovcnt)
{
    /* Touch each page now: a failure within the write would come too late. */
    for (int i = 0; i < iovcnt; i++) {
        const char *at = iov[i].iov_base, *end = at + iov[i].iov_len;

        for (; at < end; at = QEMU_ALIGN_PTR_UP(at + 1, CP_BLOCK_SIZE)) {
            qatomic_read(at);
        }
    }
    return !cp_lazy_check(NULL);
}

/* A simulation ends soon, and shares the host with others: fetch less. */
static bool is_sparing(const CpLoad *load)
{
    return load->verbatim;
}

bool cp_lazy_start(const CpLoad *load, GPtrArray *blocks, Error **errp)
{
    static const CpPagerOps ops = {
        .failed = pager_failed,
        .released = pager_released,
        .ended = pager_ended,
    };
    static NotifierWithReturn notifier = { .notify = migration_begins };

    GLOBAL_STATE_CODE();
    if (!lazy.bh) {
        /* Nested event loops, in which no VM may stop, do not poll this. */
        lazy.bh = aio_bh_new(iohandler_get_aio_context(), end_bh, NULL);
        precopy_add_notifier(&notifier);
    }
    QEMU_LOCK_GUARD(&lazy.lock);
    assert(!lazy.pager);
    g_clear_pointer(&lazy.err, error_free);
    lazy.stopped = false;
    lazy.pager = cp_pager_new(load->store, load->manifest, blocks,
                              is_sparing(load), &ops, errp);
    lazy.pending = lazy.pager;
    qatomic_set(&cp_lazy_output_check, bars_output);
    return lazy.pager;
}

bool cp_lazy_commit(Error **errp)
{
    QEMU_LOCK_GUARD(&lazy.lock);
    if (lazy.err) {
        error_propagate(errp, error_copy(lazy.err));
        return false;
    }
    lazy.committed = true;
    return true;
}

void cp_lazy_cancel(void)
{
    free_pager();
    g_clear_pointer(&lazy.err, error_free);
}

bool cp_lazy_pending(void)
{
    QEMU_LOCK_GUARD(&lazy.lock);
    return lazy.pending;
}

void cp_lazy_wait(void)
{
    QEMU_LOCK_GUARD(&lazy.lock);
    while (lazy.pending) {
        if (lazy.pager) {
            cp_pager_want_all(lazy.pager);
        }
        qemu_cond_wait(&lazy.released, &lazy.lock);
    }
}

bool cp_lazy_check(Error **errp)
{
    QEMU_LOCK_GUARD(&lazy.lock);
    if (lazy.stopped && !runstate_check(RUN_STATE_INTERNAL_ERROR) &&
        !cp_vm_migrating()) {
        g_clear_pointer(&lazy.err, error_free);
    }
    if (lazy.err) {
        error_setg(errp, "Part of the VM's memory could not be loaded: %s; "
                   "load another checkpoint", error_get_pretty(lazy.err));
    }
    if (!lazy.pending && !lazy.err) {
        qatomic_set(&cp_lazy_output_check, NULL);
    }
    return !lazy.err;
}

void cp_ram_before_discard(RAMBlock *rb, uint64_t start, size_t length)
{
    QEMU_LOCK_GUARD(&lazy.lock);
    if (lazy.pager) {
        cp_pager_skip(lazy.pager, rb, start / CP_BLOCK_SIZE,
                      length / CP_BLOCK_SIZE);
    }
}

void cp_lazy_before_load(CpLoad *load)
{
    wait_and_reap();
    /* Pages that have failed are wrong, without being in the dirty log. */
    if (!cp_lazy_check(NULL)) {
        load->base = NULL;
    }
}

/* The fillers start only now, so as not to slow the rest of the load. */
static void lazy_loaded(const CpLoad *load)
{
    if (lazy.pager) {
        cp_pager_fill(lazy.pager);
    }
    if (lazy.pager && !is_sparing(load)) {
        cp_pager_want_all(lazy.pager);
    }
}

static void lazy_status(CpStatus *status)
{
    if (status->load) {
        status->load->pending = cp_lazy_pending();
    }
}

const CpListener cp_ram_listener = {
    .loaded = lazy_loaded,
    .status = lazy_status,
};
