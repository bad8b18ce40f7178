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
/* Play no more of this log; the reason, or NULL if there has been none. */
void cp_replay_fail(const char *reason);
const char *cp_replay_failure(void);
/* Do to a stopped VM what a recording does at each checkpoint. */
bool cp_replay_settle(const CpSectionList *sections, GBytes *devices,
                      Error **errp);

/* With empty TLBs: is the log an @old one, recorded without tlb.c? */
void cp_tlb_choose(bool old);

/* The vCPU thread */

/* run-to-cp decides how far the vCPUs run, and when their thread sleeps. */
typedef struct CpReplayDriver {
    /* Before each turn of a vCPU: how many instructions it may run. */
    int64_t (*turn)(void);
    void (*ran)(void); /* after the turn */
    /* Is nothing to run, although the VM does?  A kick ends the wait. */
    bool (*waits)(void);
    void (*slept)(int64_t ns); /* the guest has been idle for that long */
} CpReplayDriver;

extern const CpReplayDriver *cp_replay_driver; /* or NULL */

/* Record or play what is due before the next instruction. */
void cp_replay_catch_up(void);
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
/* A new log begins. */
void cp_replay_restart_log_vcpu(void);
/* Choose from now on as a new process would. */
void cp_replay_forget_slice(void);

/* Networks */

/* Put a filter behind each NIC that has none. */
void cp_replay_net_init(void);
/* Drop the packets that the NICs have had no room for. */
void cp_replay_net_purge(void);

#endif
