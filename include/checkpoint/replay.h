/*
 * What QEMU's own files call of checkpoint/replay/: exact recordings
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_REPLAY_H
#define CHECKPOINT_REPLAY_H

#include "exec/mmu-access-type.h"
#include "exec/vaddr.h"

/* Is record/replay on, with its log in checkpoints and not in an rrfile? */
extern bool cp_replay_on;
void cp_replay_enable(int mode);
/* For replay_checkpoint(); @checkpoint is a mark in the log, not a saved VM. */
bool cp_replay_checkpoint(int checkpoint);
/* The host's clocks are not in the replay log. */
int64_t cp_replay_read_clock(int kind);
/* In a replay: does the log have random bytes next?  If not, draw new ones. */
bool cp_replay_has_random(void);
/* What a device should attach to in place of @backend. */
Chardev *cp_replay_chardev(Chardev *backend);
bool cp_replay_can_delete_netdev(NetClientState *nc, Error **errp);
bool cp_replay_can_hotplug_vcpu(Error **errp);

/*
 * If set, the bottom halves that have a reentrancy guard, as only those of
 * devices do, are made in this context and not in the main loop's.
 */
extern AioContext *cp_device_bh_context;

/* The vCPU thread: which vCPU runs next?  Returns its budget. */
int64_t cp_vcpu_turn(CPUState **cpu);
/* With the replay lock but no BQL: just before it runs, and after. */
bool cp_vcpu_may_run(CPUState *cpu);
void cp_vcpu_ran(void);
/* If so, the log's next interrupt or exception has to wait for another turn */
bool cp_replay_holds_back(void);
/* With the BQL but no replay lock.  If true, skip QEMU's wait for work. */
bool cp_vcpu_wait(void);
/* Around a wait for @cpu, whose thread may itself wait for the replay lock. */
bool cp_replay_lend_lock(CPUState *cpu);
void cp_replay_reclaim_lock(bool lent);

/* A NIC negotiates anew at each load, and a recording loads all the time. */
static inline int cp_relink_ms(void)
{
    return cp_replay_on ? 0 : 500;
}

/* The devices are loading the state that they have just saved; RAM stays. */
extern bool cp_replay_settling;

/* The TLB behind TCG's, which makes page walks repeatable; see tlb.c. */
extern bool cp_tlb_on;
/* Only if that is on: find an earlier walk's result; keep that of a new one. */
bool cp_tlb_find(CPUState *cpu, int mmu_idx, vaddr addr, MMUAccessType access,
                 CPUTLBEntryFull *full);
void cp_tlb_keep(CPUState *cpu, int mmu_idx, vaddr addr,
                 const CPUTLBEntryFull *full);
void cp_tlb_flush(CPUState *cpu, int mmu_idx);
/* Of the pages that equal @addr in the bits of @mask */
void cp_tlb_flush_page(CPUState *cpu, int mmu_idx, vaddr addr, vaddr mask);
/* Does a flush of @size bytes, which compares so many @bits, empty the TLB? */
bool cp_tlb_range_is_all(vaddr size, unsigned bits);
/* After a flush by an instruction that does not end its block */
void cp_tlb_fetch_again(CPUState *cpu);

/*
 * A log is being played that was recorded without that TLB.  Its guest saw the
 * misses of TCG's own TLB and jump cache, so these keep their old shape.
 * So do blocks with INTO or VMMCALL, whose whole length is in its counts.
 */
extern bool cp_tlb_old;

/* QEMU takes a TLB that stretches keep flushing for one that is too large. */
static inline size_t cp_replay_tlb_size(size_t wanted)
{
    return cp_tlb_old ? 1024 : cp_tlb_on ? MAX(wanted, 1024) : wanted;
}

static inline unsigned cp_old_jmp_cache_hash(vaddr pc, unsigned group_size)
{
    vaddr mixed = pc ^ (pc >> 6);

    return (mixed >> 12) % 64 * group_size + mixed % 64;
}

#endif
