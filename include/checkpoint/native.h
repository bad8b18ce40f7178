/*
 * What others call of target/i386/native/: stretches of user code under KVM
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_NATIVE_H
#define CHECKPOINT_NATIVE_H

struct DisasContextBase;

/* Recording */

extern bool cp_native_recording;
/* If so, before cpu_exec() looks for a block; true if @cpu may have moved. */
bool cp_native_between_blocks(CPUState *cpu);
/* TCG has begun to watch this page of RAM for writes; it has seen one. */
void cp_native_code_protected(uint64_t page);
void cp_native_code_written(uint64_t page);

/* Replaying.  These need the replay lock. */

/* A log is about to be played, unless it is @empty. */
void cp_native_open_log(bool empty);
/* Was the last one recorded with stretches? */
bool cp_native_log(void);
/* Its next event is a stretch, which is @cpu's. */
void cp_native_play(CPUState *cpu);
/* Is that stretch still running? */
bool cp_native_in_stretch(void);
/* After each turn of a vCPU. */
void cp_native_ran(void);
/* Before each instruction that is translated; behind all of a block's code. */
void cp_native_translate(struct DisasContextBase *db);
void cp_native_translate_end(struct DisasContextBase *db);

#endif
