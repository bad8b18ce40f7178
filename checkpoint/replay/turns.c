/*
 * Which vCPU runs
 *
 * The vCPUs share one thread and one clock.  A recording gives each in turn a
 * slice of the guest's time, and logs an event whenever the vCPU changes.  The
 * instructions, interrupts and exceptions that follow are that vCPU's, and a
 * replay runs no other.  Each log starts with the first vCPU.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/vm.h"
#include "hw/core/cpu.h"
#include "qemu/timer.h"
#include "system/cpu-timers.h"
#include "system/cpus.h"
#include "system/replay.h"
#include "replay/replay-internal.h"
#include "replay.h"

/* The slices of all vCPUs add up to the time of this many instructions. */
#define ROUND_INSTRUCTIONS (1 << 19)
#define SHORTEST_SLICE_INSTRUCTIONS (1 << 14)
/*
 * A vCPU that waits for another ends a turn with each PAUSE.  Changing over at
 * the first would be slow and fill the log whenever all of them wait.
 */
#define TURNS_PER_SLICE 32

static CPUState *logged; /* NULL for the first */

/* A slice outlasts a checkpoint, or frequent ones would favour one vCPU. */
static struct {
    CPUState *cpu;
    int64_t start_ns;
    int turns;
} slice;

CPUState *cp_replay_vcpu(void)
{
    return logged ?: first_cpu;
}

void cp_replay_set_vcpu(CPUState *cpu)
{
    logged = cpu;
}

void cp_replay_forget_slice(void)
{
    slice.cpu = NULL;
}

void cp_replay_play_vcpu(void)
{
    CPUState *cpu = qemu_get_cpu(replay_get_dword());

    if (cpu) {
        logged = cpu;
        replay_finish_event();
    } else {
        /* Nothing takes this event, so the replay ends as diverged. */
        replay_state.data_kind = EVENT_COUNT;
    }
}

static bool wants_to_run(CPUState *cpu)
{
    return cpu_can_run(cpu) && (!cpu->halted || cpu_has_work(cpu));
}

/* The next after @last that wants to run, or else @last. */
static CPUState *next_vcpu(CPUState *last)
{
    CPUState *cpu = last;

    do {
        cpu = CPU_NEXT(cpu) ?: first_cpu;
    } while (cpu != last && !wants_to_run(cpu));
    return cpu;
}

int64_t cp_replay_choose_vcpu(void)
{
    int cpus = cp_vm_cpus();
    int64_t now = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL);
    int64_t length = icount_to_ns(MAX(ROUND_INSTRUCTIONS / cpus,
                                      SHORTEST_SLICE_INSTRUCTIONS));

    if (cpus == 1) {
        return INT64_MAX;
    }
    if (!slice.cpu || !wants_to_run(slice.cpu) ||
        slice.turns == TURNS_PER_SLICE || now >= slice.start_ns + length) {
        slice.cpu = slice.cpu ? next_vcpu(slice.cpu) : first_cpu;
        slice.start_ns = now;
        slice.turns = 0;
    }
    slice.turns++;
    if (slice.cpu != cp_replay_vcpu()) {
        replay_save_instructions();
        replay_put_event(EVENT_VCPU);
        replay_put_dword(slice.cpu->cpu_index);
        logged = slice.cpu;
    }
    return icount_round(slice.start_ns + length - now);
}
