/*
 * What QEMU's own files call for exact recording and simulation; see patches/
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_REPLAY_HOOKS_H
#define CHECKPOINT_REPLAY_HOOKS_H

#include "qemu/atomic.h"

struct DisasContextBase;

/* Is record/replay on, with its log in checkpoints and not in an rrfile? */
extern bool cp_replay_on;
void cp_replay_enable(int mode);
bool cp_replay_checkpoint(int checkpoint);
/* The host's clocks are not in the log. */
int64_t cp_replay_read_clock(int kind);
/* What a device should attach to in place of @backend. */
Chardev *cp_replay_chardev(Chardev *backend);
bool cp_replay_can_delete_netdev(NetClientState *nc, Error **errp);

/* The vCPU thread: before its vCPUs run, to get their budget; and after. */
int64_t cp_vcpu_turn(int cpus);
void cp_vcpu_ran(void);
/* With only the BQL.  True if this has done what waiting is due. */
bool cp_vcpu_wait(void);
/* Around a wait for @cpu, whose thread may itself wait for the replay lock. */
bool cp_replay_lend_lock(CPUState *cpu);
void cp_replay_reclaim_lock(bool lent);

/* A link's negotiation starts afresh at each load, and a recording has many. */
static inline int cp_relink_ms(void)
{
    return cp_replay_on ? 0 : 500;
}

/* QEMU sizes the TLB by the host's time, and a miss sets accessed bits. */
static inline size_t cp_replay_tlb_size(size_t wanted)
{
    return cp_replay_on ? 1024 : wanted;
}

/* Set when the guest reads a device or a clock, or is interrupted. */
extern bool cp_guest_took_input;

static inline void cp_guest_takes_input(void)
{
    /* Only simulation looks, and several vCPU threads would contend. */
    if (cp_replay_on) {
        cp_guest_took_input = true;
    }
}

void cp_guest_interrupted(CPUState *cpu);
/* Without the BQL, around a translation, also one that ends in a longjmp. */
void cp_translation_begin(void);
void cp_translation_end(void);

extern bool cp_in_new_code; /* atomic */
void cp_new_code_ends(void);

/* TCG has found code that it had translated before, or runs none. */
static inline void cp_no_new_code(void)
{
    if (unlikely(qatomic_read(&cp_in_new_code))) {
        cp_new_code_ends();
    }
}

/* Before each instruction that is translated. */
void cp_goal_translate(struct DisasContextBase *db);
/* @cpu's present instruction is abandoned, unless it was to be kept. */
void cp_plugins_undo_insn(CPUState *cpu);
void cp_plugins_keep_insn(void);

#endif
