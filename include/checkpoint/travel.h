/*
 * What others call of checkpoint/travel/: moving through an exact recording
 *
 * Functions need the BQL unless they say otherwise.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_TRAVEL_H
#define CHECKPOINT_TRAVEL_H

#include "exec/vaddr.h"
#include "qapi/qapi-types-run-state.h"

struct CpPosition;
struct CpReplayOptions;
struct CpSeekOptions;
struct DisasContextBase;

/* The commands of checkpoint-travel.json */

bool coroutine_fn cp_travel_begin(const struct CpReplayOptions *opts,
                                  Error **errp);
bool coroutine_fn cp_travel_seek(const struct CpSeekOptions *opts,
                                 Error **errp);
bool coroutine_fn cp_travel_leave(Error **errp);
struct CpPosition *cp_travel_position(Error **errp);
/* The position as a line for people to read. */
char *cp_travel_describe(Error **errp);

/* For QEMU's replay-seek, which does not wait. */
void cp_travel_seek_soon(int64_t instructions, Error **errp);

/* From replay-cp to leave-cp-replay.  The next five are only for that time. */
extern bool cp_travelling;

/* In place of vm_stop() and vm_start(). */
void cp_travel_stop(RunState state);
void cp_travel_continue(void);
/* The instructions since the recording's start, or -1 if they are not known. */
int64_t cp_travel_count(void);
/* Even a read may change a device, so gdb and the monitor get an error. */
bool cp_travel_guards_devices(void);
/* For any thread: the guest has read this from a device, or got it by DMA. */
void cp_trail_note(uint64_t address, const void *data, size_t size);

/* gdb's stub */

/* True if the packet has been answered, or will be. */
bool cp_gdb_takes_packet(const char *packet);
/* gdb has sent a Ctrl-C. */
void cp_gdb_interrupts(void);
/* Should gdb send its reverse commands, if only to hear why they fail? */
bool cp_gdb_answers_reverse(void);

/* gdb's breakpoints and watchpoints; for the vCPU thread, without the BQL */

/* Should a block end before the instruction at @pc? */
bool cp_points_may_break(vaddr pc);
/* Before each instruction that is translated. */
void cp_points_translate(struct DisasContextBase *db);
/* As cpu_watchpoint_address_matches() and cpu_check_watchpoint(). */
int cp_points_watched(vaddr addr, vaddr len);
void cp_points_accessed(CPUState *cpu, vaddr addr, vaddr len, int flags,
                        uintptr_t ra);

#endif
