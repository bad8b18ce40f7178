/*
 * What the files of this folder share.  A run is one run-to-cp.
 *
 * Functions are called with the vCPUs stopped, or on their thread.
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
    CpVcpu *end; /* and those of @to */
    int64_t repeats; /* the turns of string instructions, after their first */
    Error *err; /* ends the run */
} CpRun;

/* goal.c: waiting for the registers */

void cp_goal_set(CpRun *run, bool count_repeats);
void cp_goal_clear(void);
/* Between turns: -1, or on arrival the fraction of pages that agree. */
double cp_goal_met(void);
/* Is there a vCPU that was awake, but has no goal to show how far it got? */
bool cp_goal_doubtful(void);
/* Are all vCPUs halted in the checkpoint? */
bool cp_goal_asleep(void);

/* match.c: comparing memory once the registers agree */

typedef struct CpMatch CpMatch;

/* @cpu translates virtual addresses; @end is its state in the checkpoint. */
CpMatch *cp_match_new(CpRun *run, CPUState *cpu, const CpVcpu *end);
void cp_match_free(CpMatch *match);
/* Does every page that changed between the checkpoints agree? */
bool cp_match_all(CpMatch *match);
/* The fraction of a sample that agrees, if that is enough; or else -1. */
double cp_match_most(CpMatch *match);

/* plugins.c */

/* Before a run.  Returns whether code has to be translated anew. */
bool cp_plugins_begin(bool warm_up);
void cp_plugins_report(void);
/* An interrupt or the run's end comes before @cpu's next instruction. */
void cp_plugins_leave(CPUState *cpu);

/* verify.c: the end of a replay */

/* RAM's dirty log stays on from here, for the sake of the next load. */
bool cp_verify_begin(Error **errp);
/* Are all RAM and the registers those of the checkpoint? */
bool cp_verify(CpRun *run, Error **errp);

#endif
