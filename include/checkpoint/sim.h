/*
 * What others call of checkpoint/sim/: running up to a later checkpoint
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_SIM_H
#define CHECKPOINT_SIM_H

#include "checkpoint/replay.h"

struct CpRequest;
struct DisasContextBase;

/* These need the BQL. */
void coroutine_fn cp_serve_run_to(struct CpRequest *req);
/* End the run-to-cp in progress as failed; it is over when this returns. */
void cp_sim_cancel(Error **errp);
bool cp_sim_running(void);
/* A plugin is about to install; @module is its GModule. */
void cp_plugins_add(uint64_t id, void *module);

/* The rest is for vCPU threads. */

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
/* Before each instruction that is translated. */
void cp_goal_translate(struct DisasContextBase *db);
/* If set, before cpu_exec() looks for a block; true if it must not run yet. */
extern bool cp_selecting;
bool cp_select_between_blocks(CPUState *cpu);
/* Is any plugin to see the block being translated?  Is this one? */
bool cp_plugins_shown(void);
bool cp_plugins_may_instrument(uint64_t id);
/* @cpu abandons its present instruction, so plugins take back its count... */
void cp_plugins_undo_insn(CPUState *cpu);
/* ...unless this has been called just before. */
void cp_plugins_skip_undo(void);
/* Plugins see no access to memory until the instruction ends, or the second. */
void *cp_plugins_look_away(CPUState *cpu);
void cp_plugins_look_back(CPUState *cpu, void *watchers);
/* Show them one access for each 64-byte line of a range in the TLB. */
void cp_plugins_show_range(CPUState *cpu, uint64_t address, uint64_t size,
                           int mmu_idx, bool write);

#endif
