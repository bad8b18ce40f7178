/*
 * What the guest has asked of the main loop, and not yet got
 *
 * A write that resets, powers off or suspends the machine only leaves a note
 * for the main loop, and the vCPU is already past it.  So that note is part of
 * the guest's state: a checkpoint saves it, and a load replaces it.  What the
 * host has asked for, such as quit, is neither saved nor dropped.
 *
 * A loaded request waits until the VM runs, so that one which stays paused has
 * the state that was saved.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/exports.h"
#include "checkpoint/hooks.h"
#include "hw/core/cpu.h"
#include "migration/vmstate.h"
#include "qemu/main-loop.h"
#include "system/reset.h"
#include "internal.h"

typedef struct Pending {
    CPUState *parent;
    uint8_t requests;
    uint8_t wakeup; /* a WakeupReason */
} Pending;

/* As stored */
enum {
    RESET = 1,
    POWER_OFF = 2,
    SUSPEND = 4,
    PANIC_STOP = 8,
    PANIC_EXIT = 16,
    WATCHDOG_STOP = 32,
};

static const CpMainLoopRequests *const main_loop = &cp_main_loop_requests;
static Pending loaded;

static int in_main_loop(void)
{
    ShutdownCause shutdown = qatomic_read(main_loop->shutdown);

    /* -no-reboot turns a reset into a shutdown. */
    return (*main_loop->reset == SHUTDOWN_CAUSE_GUEST_RESET ||
            shutdown == SHUTDOWN_CAUSE_GUEST_RESET ? RESET : 0) |
           (shutdown == SHUTDOWN_CAUSE_GUEST_SHUTDOWN ? POWER_OFF : 0) |
           (shutdown == SHUTDOWN_CAUSE_GUEST_PANIC ? PANIC_EXIT : 0) |
           (*main_loop->suspend ? SUSPEND : 0) |
           (*main_loop->stop == RUN_STATE_GUEST_PANICKED ? PANIC_STOP : 0) |
           (*main_loop->stop == RUN_STATE_WATCHDOG ? WATCHDOG_STOP : 0);
}

bool cp_guest_request_stops_vcpus(void)
{
    return (in_main_loop() & ~WATCHDOG_STOP) || *main_loop->wakeup ||
           *main_loop->debug || *main_loop->stop == RUN_STATE_INTERNAL_ERROR;
}

bool cp_guest_requests_power_off(void)
{
    return (in_main_loop() | loaded.requests) & POWER_OFF;
}

static void forget_loaded(void *unused)
{
    loaded = (Pending) {};
}

void cp_guest_requests_drop(void)
{
    ShutdownCause shutdown = qatomic_read(main_loop->shutdown);

    if (shutdown_caused_by_guest(*main_loop->reset)) {
        *main_loop->reset = SHUTDOWN_CAUSE_NONE;
    }
    /* The guest's request may have overwritten that of a signal. */
    if (shutdown_caused_by_guest(shutdown)) {
        qatomic_cmpxchg(main_loop->shutdown, shutdown,
                        *main_loop->signal ? SHUTDOWN_CAUSE_HOST_SIGNAL
                                           : SHUTDOWN_CAUSE_NONE);
    }
    /* The event of an I/O error has promised its stop. */
    if (*main_loop->stop != RUN_STATE_IO_ERROR) {
        *main_loop->stop = RUN_STATE__MAX;
    }
    *main_loop->suspend = false;
    *main_loop->wakeup = QEMU_WAKEUP_REASON_NONE;
    forget_loaded(NULL);
}

static void vm_state_changed(void *opaque, bool running, RunState state)
{
    int requests = loaded.requests;

    if (!running || (!requests && !loaded.wakeup)) {
        return;
    }
    if (requests & RESET) {
        qemu_system_reset_request(SHUTDOWN_CAUSE_GUEST_RESET);
    }
    if (requests & (POWER_OFF | PANIC_EXIT)) {
        qatomic_cmpxchg(main_loop->shutdown, SHUTDOWN_CAUSE_NONE,
                        requests & POWER_OFF ? SHUTDOWN_CAUSE_GUEST_SHUTDOWN
                                             : SHUTDOWN_CAUSE_GUEST_PANIC);
    }
    if (requests & (PANIC_STOP | WATCHDOG_STOP)) {
        qemu_system_vmstop_request_prepare();
        qemu_system_vmstop_request(requests & PANIC_STOP
                                   ? RUN_STATE_GUEST_PANICKED
                                   : RUN_STATE_WATCHDOG);
    }
    if (requests & SUSPEND) {
        qemu_system_suspend_request();
    }
    *main_loop->wakeup = loaded.wakeup;
    forget_loaded(NULL);
    qemu_notify_event();
}

void cp_guest_requests_init(void)
{
    qemu_add_vm_change_state_handler(vm_state_changed, NULL);
    qemu_register_reset(forget_loaded, NULL);
}

static int pending_pre_save(void *opaque)
{
    Pending *pending = opaque;

    pending->requests = in_main_loop() | loaded.requests;
    pending->wakeup = *main_loop->wakeup ?: loaded.wakeup;
    return 0;
}

static int pending_post_load(void *opaque, int version_id)
{
    Pending *pending = opaque;

    if (pending->wakeup > QEMU_WAKEUP_REASON_OTHER) {
        return -EINVAL;
    }
    loaded = *pending;
    return 0;
}

static bool pending_needed(void *cpu)
{
    Pending pending;

    pending_pre_save(&pending);
    return cpu == first_cpu && (pending.requests || pending.wakeup);
}

static const VMStateDescription vmstate_requests = {
    .name = "checkpoint/cpu/pending/requests",
    .pre_save = pending_pre_save,
    .post_load = pending_post_load,
    .fields = (const VMStateField[]) {
        VMSTATE_UINT8(requests, Pending),
        VMSTATE_UINT8(wakeup, Pending),
        VMSTATE_END_OF_LIST()
    }
};

const VMStateDescription vmstate_cp_guest_requests = {
    .name = "checkpoint/cpu/pending",
    .needed = pending_needed,
    .fields = (const VMStateField[]) {
        VMSTATE_WITH_TMP(CPUState, Pending, vmstate_requests),
        VMSTATE_END_OF_LIST()
    }
};
