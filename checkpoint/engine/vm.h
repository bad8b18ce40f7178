/*
 * The VM as a whole: its run state, and stopping it
 *
 * Everything needs the BQL.  What stops or starts the VM is for the top of the
 * main loop.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_ENGINE_VM_H
#define CP_ENGINE_VM_H

#include "migration/vmstate.h"

/* Is the VM in a migration, or waiting for one, or gone through one? */
bool cp_vm_migrating(void);
/* Can it be saved or loaded now? */
bool cp_vm_check(Error **errp);
int cp_vm_cpus(void);
/* The host's cores that its vCPUs leave over, but at least one. */
int cp_vm_spare_cores(void);

/*
 * The pause is the short stop in which a checkpoint gets its instant.  Unlike
 * vm_stop(), it flushes no disk, sends no event, lets the guest's clocks run on
 * and keeps the disks drained.
 */
typedef enum CpPauseStep {
    CP_PAUSE_BEGINS,
    CP_PAUSE_VCPUS_STOPPED,
    CP_PAUSE_DISKS_DRAINED,
    CP_PAUSE_VCPUS_RESUME,
    CP_PAUSE_ENDS,
} CpPauseStep;

typedef void CpPauseFunc(CpPauseStep step);

/* The VM may be stopped already.  If it runs, @step hears of each, or NULL. */
void cp_pause_begin(CpPauseFunc *step);
void cp_pause_end(void);

/* A load stops the clocks too.  If @quiet, there is no STOP or RESUME. */
void cp_stop_for_load(bool quiet);
void cp_resume_after_load(bool quiet);

/* Stop @cpu without waiting for that.  It stays stopped through any pause. */
void cp_vcpu_park(CPUState *cpu);
void cp_vcpus_unpark(void);

/* How many vCPU threads wait for work; a watch, if set, hears of changes. */
extern int cp_vcpus_sleeping;
extern void (*cp_vcpus_sleep_watch)(bool sleeps);

/*
 * The resets and power-offs that the guest has asked for, and not yet got, as a
 * subsection for the first vCPU.  Drop the present ones before it is loaded.
 */
extern const VMStateDescription vmstate_cp_guest_requests;
void cp_guest_requests_drop(void);
bool cp_guest_requests_power_off(void);

#endif
