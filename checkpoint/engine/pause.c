/*
 * Stopping the VM for a moment, unnoticed
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block.h"
#include "checkpoint/hooks.h"
#include "cp/checkpoint/group/internal.h"
#include "cp/target/target.h"
#include "hw/core/cpu.h"
#include "hw/virtio/virtio-blk.h"
#include "hw/virtio/virtio-scsi.h"
#include "migration/global_state.h"
#include "qapi/qapi-events-run-state.h"
#include "system/cpu-timers.h"
#include "system/cpus.h"
#include "system/kvm.h"
#include "system/runstate.h"
#include "vm.h"

static bool in_pause;
static bool standing_still;
static RunState state_before;
static GSList *fetched; /* the vCPUs whose registers KVM still has too */
static GSList *held; /* vCPUs, with a reference */
static GSList *resting; /* likewise: those that gdb has not let run */

bool cp_in_pause(void)
{
    return in_pause;
}

static bool interrupts_by_eventfd(VirtIODevice *vdev)
{
    VirtIOBlock *blk = (VirtIOBlock *)
        object_dynamic_cast(OBJECT(vdev), TYPE_VIRTIO_BLK);

    return vdev->vhost_started ||
           object_dynamic_cast(OBJECT(vdev), TYPE_VIRTIO_SCSI_COMMON) ||
           (blk && (blk->conf.iothread || blk->conf.iothread_vq_mapping_list));
}

/*
 * Each ioeventfd would cost a memory transaction, and the main loop does not
 * serve it in the pause anyway.  But an interrupt that waits in an eventfd
 * reaches the device state only when the notifiers are taken down.
 */
bool cp_virtio_keeps_notifiers(VirtIODevice *vdev)
{
    return in_pause && (vdev->status & VIRTIO_CONFIG_S_DRIVER_OK) &&
           !interrupts_by_eventfd(vdev);
}

/* cpu_synchronize_state() would wake each vCPU's thread and wait for it. */
static void fetch_registers(void)
{
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        if (!cpu->vcpu_dirty && kvm_arch_get_registers(cpu, NULL) == 0) {
            cpu->vcpu_dirty = true;
            fetched = g_slist_prepend(fetched, cpu);
        }
    }
}

/* They were only read, so the vCPU need not write them back. */
static void drop_registers(void *cpu)
{
    CPU(cpu)->vcpu_dirty = false;
}

static void stop_vcpu(void *cpu, void *unused)
{
    if (cpu == current_cpu) {
        cpu_stop_current();
    } else if (CPU(cpu)->created) {
        cpu_pause(cpu);
    }
}

/* Nothing else leaves a vCPU of a running VM stopped for longer. */
static void note_resting(void)
{
    CPUState *cpu;

    /* A load that wrecked the VM has left some. */
    g_slist_free_full(g_steal_pointer(&resting), object_unref);
    CPU_FOREACH(cpu) {
        if (runstate_is_running() && cpu->stopped && !g_slist_find(held, cpu) &&
            !cp_pending_holds_vcpus()) {
            resting = g_slist_prepend(resting, object_ref(cpu));
        }
    }
}

/* Its thread has not seen the resume, since we have kept the BQL. */
static void rest_again(void *cpu)
{
    CPU(cpu)->stopped = true;
    object_unref(cpu);
}

/* Waiting for a sleeping thread to answer would give away the host's core. */
static void stop_all_vcpus(void)
{
    CPUState *cpu;

    if (!cp_all_vcpus_sleep()) {
        pause_all_vcpus();
        return;
    }
    qemu_clock_enable(QEMU_CLOCK_VIRTUAL, false);
    CPU_FOREACH(cpu) {
        cpu->stopped = true;
    }
}

/* KVM's clocks cannot be stopped. */
static void rewind_kvm(void)
{
    if (standing_still && kvm_enabled()) {
        cp_kvm_rewind_clocks();
    }
}

void cp_pause_begin(bool still)
{
    standing_still = still && runstate_is_running();
    if (standing_still) {
        cp_standstill_begin();
    }
    if (runstate_is_running()) {
        note_resting();
        stop_all_vcpus();
    }
    if (standing_still && kvm_enabled()) {
        cp_kvm_mark_clocks();
    }
    state_before = runstate_get();
    global_state_store();
    if (runstate_is_live(state_before)) {
        /* Devices settle here; vhost hands over its rings and dirty bits. */
        in_pause = true;
        runstate_set(RUN_STATE_SAVE_VM);
        vm_state_notify(false, RUN_STATE_SAVE_VM);
    }
    bdrv_drain_all_begin();
    /* The wait for the disks must not be in what is saved either. */
    rewind_kvm();
    /* Not before: a request that completes raises an interrupt. */
    if (in_pause && kvm_enabled()) {
        fetch_registers();
    }
}

void cp_pause_end(void)
{
    g_slist_free_full(g_steal_pointer(&fetched), drop_registers);
    bdrv_drain_all_end();
    if (in_pause) {
        runstate_set(state_before);
        vm_state_notify(true, state_before);
        in_pause = false;
        rewind_kvm();
        resume_all_vcpus();
        g_slist_foreach(held, stop_vcpu, NULL);
    }
    g_slist_free_full(g_steal_pointer(&resting), rest_again);
    if (standing_still) {
        cp_standstill_end();
    }
}

static bool all_stopped(void)
{
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        if (!cpu->stopped) {
            return false;
        }
    }
    return true;
}

/* vm_stop() would also flush the disks, whose writes are about to be undone. */
void cp_pause_for_load(bool quiet)
{
    note_resting();
    vm_set_suspended(!runstate_is_running());
    runstate_set(RUN_STATE_RESTORE_VM);
    cpu_disable_ticks();
    /* Those that are held need not be woken to be stopped. */
    if (all_stopped()) {
        qemu_clock_enable(QEMU_CLOCK_VIRTUAL, false);
    } else {
        pause_all_vcpus();
    }
    vm_state_notify(false, RUN_STATE_RESTORE_VM);
    if (!quiet) {
        qapi_event_send_stop();
    }
}

void cp_pause_resume_loaded(bool quiet)
{
    if (!quiet || vm_get_suspended()) {
        vm_start();
    } else {
        cpu_enable_ticks();
        runstate_set(RUN_STATE_RUNNING);
        vm_state_notify(true, RUN_STATE_RUNNING);
        resume_all_vcpus();
    }
    g_slist_free_full(g_steal_pointer(&resting), rest_again);
}

void cp_pause_hold(CPUState *cpu)
{
    if (!g_slist_find(held, cpu)) {
        held = g_slist_prepend(held, object_ref(cpu));
    }
    stop_vcpu(cpu, NULL);
}

static void release_vcpu(void *cpu)
{
    if (runstate_is_running() && CPU(cpu)->created &&
        !cp_pending_holds_vcpus() &&
        (CPU(cpu)->stop || CPU(cpu)->stopped)) {
        cpu_resume(cpu);
    }
    object_unref(cpu);
}

void cp_pause_release(void)
{
    g_slist_free_full(g_steal_pointer(&held), release_vcpu);
}

/* Waking each vCPU's thread for each ioctl would be most of a rollback. */
bool cp_run_for_cpu(CPUState *cpu)
{
    return cp_rolling_back() && kvm_enabled() && cpu->stopped;
}
