/*
 * For a build without checkpoint/replay/
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/replay.h"
#include "system/replay.h"
#include "stub.h"

static bool check_vm(Error **errp)
{
    return replay_mode == REPLAY_MODE_NONE ||
           stub_refuse("checkpoints under record/replay", errp);
}

const CpListener cp_replay_listener = { .check_vm = check_vm };
const CpCaptureOps cp_capture_replay;
bool cp_replay_on, cp_replay_settling, cp_tlb_on, cp_tlb_old;

void cp_replay_enable(int mode)
{
    error_setg(&error_fatal, "File name not specified for replay");
}

STUB(bool cp_tlb_find(CPUState *cpu, int mmu_idx, vaddr addr,
                      MMUAccessType access, CPUTLBEntryFull *full), false)
STUB(void cp_tlb_keep(CPUState *cpu, int mmu_idx, vaddr addr,
                      const CPUTLBEntryFull *full))
STUB(void cp_tlb_flush(CPUState *cpu, int mmu_idx))
STUB(void cp_tlb_flush_page(CPUState *cpu, int mmu_idx, vaddr addr, vaddr mask))
STUB(bool cp_tlb_range_is_all(vaddr size, unsigned bits), true)
STUB(void cp_tlb_fetch_again(CPUState *cpu))
STUB(bool cp_replay_checkpoint(int checkpoint), true)
STUB(int64_t cp_replay_read_clock(int kind), 0)
STUB(bool cp_replay_has_random(void), true)
STUB(Chardev *cp_replay_chardev(Chardev *backend), backend)
STUB(bool cp_replay_can_delete_netdev(NetClientState *nc, Error **errp), true)
STUB(bool cp_replay_can_hotplug_vcpu(Error **errp), true)
STUB(int64_t cp_vcpu_turn(CPUState **cpu), 0)
STUB(bool cp_vcpu_may_run(CPUState *cpu), true)
STUB(void cp_vcpu_ran(void))
STUB(bool cp_replay_holds_back(void), false)
STUB(bool cp_vcpu_wait(void), false)
STUB(bool cp_replay_lend_lock(CPUState *cpu), false)
STUB(void cp_replay_reclaim_lock(bool lent))
