/*
 * Running a loaded VM up to a later checkpoint, for simulators
 *
 * Such a run is a leg.  Functions need the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_SIM_H
#define CHECKPOINT_SIM_H

#include "cp/checkpoint/store/store.h"
#include "qapi/qapi-types-checkpoint.h"

/* The VM has just been loaded.  A leg can start only until it runs. */
void cp_sim_loaded(void);
/* The VM descends from checkpoint @from.  @arrived is called on arrival. */
bool cp_sim_start(CpStore *store, int64_t from, const CpRunOptions *opts,
                  void (*arrived)(int64_t id), Error **errp);
/* Ends the leg as failed, before it returns. */
void cp_sim_cancel(Error **errp);
bool cp_sim_running(void);
int64_t cp_sim_instructions(void);
/* How the latest leg ended, or NULL. */
const CpReached *cp_sim_reached(void);

/* For the vCPU thread: see to the leg; returns how much it may run. */
int64_t cp_sim_turn(void);
void cp_sim_slept(int64_t ns);

#endif
