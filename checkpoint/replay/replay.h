/*
 * Record/replay whose log is kept in checkpoints
 *
 * This is -icount rr= without an rrfile.  Each checkpoint has the log from
 * its parent on, so intervals replay on their own.  Simulation uses rr=record
 * too, and drops the log: what it wants is devices that act at repeatable
 * moments.
 *
 * Functions need the BQL and the replay lock, which the main loop holds.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_REPLAY_REPLAY_H
#define CP_REPLAY_REPLAY_H

#include "checkpoint/replay.h"
#include "cp/checkpoint/format/format.h"

/* The replay log */

#define EVENT_NATIVE_LOG (EVENT_CHECKPOINT + CHECKPOINT_INIT)
#define EVENT_STRETCH (EVENT_CHECKPOINT + CHECKPOINT_CLOCK_WARP_START)

/* Can this machine be recorded exactly? */
bool cp_replay_check_machine(Error **errp);
/* Play @manifest's log from now on, or nothing if that is NULL. */
bool cp_replay_open(CpStore *store, const CpManifest *manifest, Error **errp);
/* Did the release of format 1 record that log? */
bool cp_replay_is_old(void);
bool cp_replay_at_end(void);
/* Play no more of this log.  A NULL @reason takes an earlier one back. */
void cp_replay_fail(const char *reason);
/* That reason, or NULL. */
const char *cp_replay_failure(void);
/* Before each turn.  The replay fails if too many have led nowhere. */
void cp_replay_expect_progress(void);
/* Go on from here without a log, as a recording that is not kept. */
void cp_replay_go_live(void);
/* Do to a stopped VM what a recording does at each checkpoint. */
bool cp_replay_settle(const CpSectionList *sections, GBytes *devices,
                      Error **errp);

/* The end of a replay */

/* RAM's dirty log stays on from here, for the sake of the next load. */
bool cp_verify_begin(Error **errp);
/* Are all RAM and the registers those of @to?  This empties the dirty log. */
bool cp_verify(CpStore *store, const CpManifest *from, const CpManifest *to,
               Error **errp);

/* Places to return to in the log that is being played; between turns */

typedef struct CpBookmark CpBookmark;

/* To be freed with g_free(). */
CpBookmark *cp_bookmark_new(void);
/* This also sets the count of instructions, the clock, and whose turn it is. */
void cp_bookmark_return(const CpBookmark *bookmark);
/* The event of a stretch is about to be played. */
void cp_bookmark_note_stretch(void);

/* The TLB */

/* With empty TLBs: is the log an @old one, recorded without tlb.c? */
void cp_tlb_choose(bool old);
/* All that a guest can see of the TLBs.  For the vCPU thread, between turns. */
GBytes *cp_tlb_copy(void);
void cp_tlb_put_back(GBytes *copy);

/* The vCPU thread */

/* A driver decides how far the vCPUs run, and when their thread sleeps. */
typedef struct CpReplayDriver {
    /* Before each turn of a vCPU: how many instructions it may run. */
    int64_t (*turn)(void);
    void (*ran)(void); /* after the turn */
    /* Is nothing to run, although the VM does?  A kick ends the wait. */
    bool (*waits)(void);
    /* Optional: the guest has been idle for that long. */
    void (*slept)(int64_t ns);
    /* Optional: must an interrupt or exception wait for the next turn? */
    bool (*holds_back)(void);
} CpReplayDriver;

extern const CpReplayDriver *cp_replay_driver; /* or NULL */

/* Record or play what is due before the next instruction. */
void cp_replay_catch_up(void);
/* Is the log's next event an interrupt or an exception? */
bool cp_replay_trap_is_next(void);
/* Has a device left something to be done, as a disk request does? */
bool cp_replay_has_work(void);
/* Do that now, for a VM that is about to leave its log. */
void cp_replay_finish_work(void);
/* Let @ns of the guest's time pass. */
void cp_replay_skip_time(int64_t ns);

/* Which vCPU runs */

/* The index of a vCPU follows.  As in vcpu.c, the number is a stock event's. */
#define EVENT_VCPU (EVENT_CHECKPOINT + CHECKPOINT_CLOCK_VIRTUAL_RT)

/* The vCPU that the log is about at this point; no other runs.  Needs no BQL */
CPUState *cp_replay_vcpu(void);
/* Choose and log who runs next.  Returns how many instructions it may run. */
int64_t cp_replay_choose_vcpu(void);
/* Play the EVENT_VCPU that is next. */
void cp_replay_play_vcpu(void);
/* The log is about @cpu from here on; NULL stands for the first. */
void cp_replay_set_vcpu(CPUState *cpu);
/* Choose from now on as a new process would. */
void cp_replay_forget_slice(void);

/* What devices write to their character back ends is dropped. */
extern bool cp_replay_muted;

/* Networks */

/* Put a filter behind each NIC that has none. */
void cp_replay_net_init(void);
/* Drop the packets that the NICs have had no room for. */
void cp_replay_net_purge(void);

#endif
