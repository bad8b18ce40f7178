/*
 * The short stop in which a checkpoint gets its instant
 *
 * Unlike vm_stop(), it flushes no disk, sends no event, lets the guest's
 * clocks run on and keeps the disks drained.  For the top of the main loop.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_PAUSE_H
#define CHECKPOINT_PAUSE_H

/* The VM may be stopped already.  If @still, its clocks do not run on. */
void cp_pause_begin(bool still);
void cp_pause_end(void);

/* For a live VM.  Its clocks stop, and if @quiet there is no event. */
void cp_pause_for_load(bool quiet);
void cp_pause_resume_loaded(bool quiet);

/* Stop @cpu, without waiting for that.  A pause does not let it go on. */
void cp_pause_hold(CPUState *cpu);
void cp_pause_release(void);

#endif
