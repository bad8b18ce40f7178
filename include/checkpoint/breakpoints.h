/*
 * Keeping gdb's breakpoints out of checkpoints
 *
 * These need the BQL and stopped vCPUs, and do nothing under TCG.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_BREAKPOINTS_H
#define CHECKPOINT_BREAKPOINTS_H

struct kvm_sw_breakpoint;

/* KVM's code calls this once it has written the breakpoint through @cpu. */
void cp_breakpoint_inserted(CPUState *cpu, struct kvm_sw_breakpoint *bp);

/* Give the guest its own bytes back.  Their pages become dirty. */
void cp_breakpoints_lift(void);
/* Undo that.  If RAM was @loaded meanwhile, find their places anew. */
void cp_breakpoints_plant(bool loaded);

#endif
