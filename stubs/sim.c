/*
 * For a build without checkpoint/sim/
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/sim.h"
#include "stub.h"

const CpListener cp_sim_listener;
bool cp_guest_took_input;
bool cp_selecting;

void coroutine_fn cp_serve_run_to(CpRequest *req)
{
    cp_sim_cancel(&req->err);
}

void cp_sim_cancel(Error **errp)
{
    stub_refuse("run-to-cp", errp);
}

STUB(bool cp_sim_running(void), false)
STUB(void cp_plugins_add(uint64_t id, void *module))
STUB(void cp_guest_interrupted(CPUState *cpu))
STUB(void cp_goal_translate(struct DisasContextBase *db))
STUB(bool cp_select_between_blocks(CPUState *cpu), false)
STUB(bool cp_plugins_shown(void), true)
STUB(bool cp_plugins_may_instrument(uint64_t id), true)
STUB(void cp_plugins_undo_insn(CPUState *cpu))
STUB(void cp_plugins_skip_undo(void))
STUB(void *cp_plugins_look_away(CPUState *cpu), NULL)
STUB(void cp_plugins_look_back(CPUState *cpu, void *watchers))
STUB(void cp_plugins_show_range(CPUState *cpu, uint64_t address, uint64_t size,
                                int mmu_idx, bool write))
