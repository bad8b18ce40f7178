/*
 * The parts of a run; see checkpoint/sim.h
 *
 * They are called with the vCPUs stopped, or on their thread.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_SIM_INTERNAL_H
#define CP_SIM_INTERNAL_H

#include "checkpoint/sim.h"
#include "cp/target/target.h"

typedef struct CpRun {
    CpStore *store;
    CpManifest *from;
    CpManifest *to;
    CpMachine *machine; /* that of @to */
    CpVcpu *start; /* the vCPUs of @from */
    CpVcpu *end;
    bool count_repeats;
    int64_t repeats; /* the turns of string instructions, after their first */
    Error *err; /* ends the run */
} CpRun;

/* goal.c: waiting for the registers */

void cp_goal_set(CpRun *run);
void cp_goal_clear(void);
/* Between the vCPUs' turns: the share of pages that agree, or else -1. */
double cp_goal_met(void);
/* Is there a vCPU that was awake, but has no goal to show how far it got? */
bool cp_goal_doubtful(void);
/* Are all vCPUs halted in the checkpoint? */
bool cp_goal_asleep(void);

/* match.c: comparing memory once the registers agree */

typedef struct CpMatch CpMatch;

/* @cpu is the one to look through, and @end its state in the checkpoint. */
CpMatch *cp_match_new(CpRun *run, CPUState *cpu, const CpVcpu *end);
void cp_match_free(CpMatch *match);
/* Does every page that changed between the checkpoints agree? */
bool cp_match_all(CpMatch *match);
/* The share of a sample that agrees, if that is enough; or else -1. */
double cp_match_most(CpMatch *match);

/* plugins.c */

/* With the vCPUs stopped, before a run; translated code is dropped after. */
void cp_plugins_begin(bool warm_up);
/* @cpu does not go on where it is, for now. */
void cp_plugins_leave(CPUState *cpu);

/* verify.c: the end of a replay */

bool cp_verify_begin(Error **errp);
/* Are all RAM and the registers those of the checkpoint? */
bool cp_verify(CpRun *run, Error **errp);
void cp_verify_end(void);

#endif
