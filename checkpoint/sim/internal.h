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
#include "qapi/qapi-types-checkpoint.h"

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

/* select.c: which instructions count, and whose they are */

/* Count into @result from here on; also in a run that has stopped partway. */
void cp_select_begin(const CpRunOptions *opts, CpReached *result);
/* Do these select the same instructions as that run's? */
bool cp_select_same(const CpRunOptions *opts);
/* How many instructions @cpu may run before stop-after could be reached. */
int64_t cp_select_allowed(CPUState *cpu);
/* After each turn. */
void cp_select_count(void);
void cp_select_end(bool partway);

/* process.c */

#define CP_SPACE_ID_SIZE sizeof("p0123456789abcdef-0123456789abcdef")

/* The name of @cpu's process, until the next call, and its @id; or NULL. */
const char *cp_process_find(CPUState *cpu, char id[CP_SPACE_ID_SIZE]);
/* The anchor of that process's stack.  False if @id is not such an id. */
bool cp_process_anchor(const char *id, uint64_t *anchor);

/* without.c: the address spaces that a run leaves out */

typedef struct CpWithout CpWithout;

/* @list is not copied. */
CpWithout *cp_without_new(const CpSpaceSinceList *list);
void cp_without_free(CpWithout *without);
/* Is that space left out by now? */
bool cp_without_has(const CpWithout *without, const char *id);
/* Whenever another address space or vCPU is about to run. */
void cp_without_watch(CpWithout *without);
/* For CpReached, at the end. */
CpSpaceSinceList *cp_without_renewed(CpWithout *without);

/* plugins.c */

typedef enum CpAudience {
    CP_SHOW_ALL,
    CP_SHOW_WARMING, /* only to the plugins that can warm up, and as that */
    CP_SHOW_NONE,
} CpAudience;

/* Before a run, and after it. */
void cp_plugins_begin(bool warm_up);
void cp_plugins_end(void);
/* Which plugins see the blocks that @cpu runs next. */
void cp_plugins_show(CPUState *cpu, CpAudience audience);
/* Those blocks are in the address space that has this @id. */
void cp_plugins_enter(CPUState *cpu, const char *id);
void cp_plugins_report(bool goes_on);
/* For each plugin, in the order of loading: can it warm up? */
boolList *cp_plugins_warming(void);
/* An interrupt or the run's end comes before @cpu's next instruction. */
void cp_plugins_leave(CPUState *cpu);

#endif
