/*
 * Stopping the VM for a moment, unnoticed
 *
 * A checkpoint's pause and a load share stop_vcpus() and resume(), which are
 * the core of vm_stop() and vm_start() without the flush and the events.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block.h"
#include "checkpoint/hooks.h"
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

bool cp_in_pause;
int cp_vcpus_sleeping;
void (*cp_vcpus_sleep_watch)(bool sleeps);

/* Of the pause in progress */
static CpPauseFunc *step_func;
static RunState state_before;
static GSList *fetched; /* the vCPUs whose registers KVM still has too */

/* Each of these has a reference to its vCPUs. */
static GSList *parked;
static GSList *debugged; /* those that gdb had not let run before the stop */

void cp_vcpu_sleeps(bool sleeps)
{
    cp_vcpus_sleeping += sleeps ? 1 : -1;
    if (cp_vcpus_sleep_watch) {
        cp_vcpus_sleep_watch(sleeps);
    }
}

static void stop_vcpu(void *cpu, void *unused)
{
    if (cpu == current_cpu) {
        cpu_stop_current();
    } else if (CPU(cpu)->created) {
        cpu_pause(cpu);
    }
}

void cp_vcpu_park(CPUState *cpu)
{
    GLOBAL_STATE_CODE();
    if (!g_slist_find(parked, cpu)) {
        parked = g_slist_prepend(parked, object_ref(cpu));
    }
    stop_vcpu(cpu, NULL);
}

static void unpark(void *cpu)
{
    if (runstate_is_running() && CPU(cpu)->created &&
        !cp_guest_request_stops_vcpus() &&
        (CPU(cpu)->stop || CPU(cpu)->stopped)) {
        cpu_resume(cpu);
    }
    object_unref(cpu);
}

void cp_vcpus_unpark(void)
{
    GLOBAL_STATE_CODE();
    g_slist_free_full(g_steal_pointer(&parked), unpark);
}

/* In a running VM, only gdb leaves a vCPU stopped that we do not know of. */
static void note_debugged(void)
{
    CPUState *cpu;

    /* A load that wrecked the VM has not resumed it, and has left some. */
    g_slist_free_full(g_steal_pointer(&debugged), object_unref);
    CPU_FOREACH(cpu) {
        if (runstate_is_running() && cpu->stopped &&
            !g_slist_find(parked, cpu) && !cp_guest_request_stops_vcpus()) {
            debugged = g_slist_prepend(debugged, object_ref(cpu));
        }
    }
}

/* Its thread has not seen the resume, since we have kept the BQL. */
static void stop_again(void *cpu)
{
    CPU(cpu)->stopped = true;
    object_unref(cpu);
}

/* If all are @idle, only mark them: a thread that we woke could preempt us. */
static void stop_vcpus(bool idle)
{
    CPUState *cpu;

    if (!idle) {
        pause_all_vcpus();
        return;
    }
    qemu_clock_enable(QEMU_CLOCK_VIRTUAL, false);
    CPU_FOREACH(cpu) {
        cpu->stopped = true;
    }
}

static void tell(CpPauseStep step)
{
    if (step_func) {
        step_func(step);
    }
}

static void resume(RunState state)
{
    runstate_set(state);
    vm_state_notify(true, state);
    cp_in_pause = false;
    tell(CP_PAUSE_VCPUS_RESUME);
    resume_all_vcpus();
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

void cp_pause_begin(CpPauseFunc *step)
{
    GLOBAL_STATE_CODE();
    if (runstate_is_running()) {
        step_func = step;
        tell(CP_PAUSE_BEGINS);
        note_debugged();
        stop_vcpus(cp_vcpus_sleeping == cp_vm_cpus());
        tell(CP_PAUSE_VCPUS_STOPPED);
    }
    state_before = runstate_get();
    global_state_store();
    if (runstate_is_live(state_before)) {
        /* Devices settle here; vhost hands over its rings and dirty bits. */
        cp_in_pause = true;
        runstate_set(RUN_STATE_SAVE_VM);
        vm_state_notify(false, RUN_STATE_SAVE_VM);
    }
    bdrv_drain_all_begin();
    tell(CP_PAUSE_DISKS_DRAINED);
    /* Not before: a request that completes raises an interrupt. */
    if (cp_in_pause && kvm_enabled()) {
        fetch_registers();
    }
}

void cp_pause_end(void)
{
    g_slist_free_full(g_steal_pointer(&fetched), drop_registers);
    bdrv_drain_all_end();
    if (cp_in_pause) {
        resume(state_before);
        g_slist_foreach(parked, stop_vcpu, NULL);
    }
    g_slist_free_full(g_steal_pointer(&debugged), stop_again);
    tell(CP_PAUSE_ENDS);
    step_func = NULL;
}

void cp_stop_for_load(bool quiet)
{
    bool all_stopped = true;
    CPUState *cpu;

    note_debugged();
    vm_set_suspended(!runstate_is_running());
    runstate_set(RUN_STATE_RESTORE_VM);
    cpu_disable_ticks();
    CPU_FOREACH(cpu) {
        all_stopped &= cpu->stopped;
    }
    stop_vcpus(all_stopped);
    vm_state_notify(false, RUN_STATE_RESTORE_VM);
    if (!quiet) {
        qapi_event_send_stop();
    }
}

void cp_resume_after_load(bool quiet)
{
    if (!quiet || vm_get_suspended()) {
        vm_start();
    } else {
        cpu_enable_ticks();
        resume(RUN_STATE_RUNNING);
    }
    g_slist_free_full(g_steal_pointer(&debugged), stop_again);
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
bool cp_virtio_leaves_notifiers(VirtIODevice *vdev)
{
    return cp_in_pause && (vdev->status & VIRTIO_CONFIG_S_DRIVER_OK) &&
           !interrupts_by_eventfd(vdev);
}

/* Waking each vCPU's thread for each ioctl would be most of a rollback. */
bool cp_run_for_cpu(CPUState *cpu)
{
    return cp_rolling_back && kvm_enabled() && cpu->stopped;
}
