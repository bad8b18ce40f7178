/*
 * Predicting whether a stretch will pay
 *
 * One costs as much as tens of thousands of instructions in TCG, and a program
 * may be back in the kernel after ten.  So each place at which user code goes
 * on has a wait, which grows when a stretch from there has not paid, and
 * shrinks when one has or would have.  Only speed depends on this.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "policy.h"
#include "qemu/timer.h"

#define PLACE_BITS 12
#define WAIT_FIRST 2048
#define WAIT_MAX (1 << 19)
/* So many instructions would surely have paid, or more where trips are slow. */
#define WORTH_INSTRUCTIONS (1 << 17)
#define WORTH_PER_TRIP_NS 4
/* The same for blocks that TCG has to translate */
#define WORTH_BLOCKS 8
#define TRIP_NS_PER_BLOCK (4 * SCALE_US)
/* Somewhat fewer instructions than lie between the ticks of a 1000 Hz timer */
#define TICK_INSTRUCTIONS 200000

/* What TCG takes, about */
#define TCG_SLOWDOWN 5
#define TCG_NS_PER_NEW_PAGE (200 * SCALE_US)
/* What a stretch costs afterwards, in TCG's emptied TLB */
#define AFTERMATH_NS (15 * SCALE_US)
/*
 * And in the host's caches and TLB, which a slow trip flushes too.  Refilling
 * them also passes for the program's own time, which TCG would multiply.
 */
#define AFTERMATH_TRIPS 2

typedef struct Place {
    uint64_t pc;
    int64_t wait;
} Place;

struct CpPolicy {
    /* An interrupt returns to any place, so a new one is guessed from this. */
    bool last_paid;
    int64_t trip_ns; /* the last stretch's */
    Place places[1 << PLACE_BITS];
};

CpPolicy *cp_policy_new(void)
{
    return g_new0(CpPolicy, 1);
}

static unsigned place_of(uint64_t pc)
{
    return pc * 0x9e3779b97f4a7c15 >> (64 - PLACE_BITS);
}

int64_t cp_policy_wait(const CpPolicy *policy, uint64_t pc)
{
    const Place *place = &policy->places[place_of(pc)];

    if (place->pc == pc) {
        return place->wait;
    }
    return policy->last_paid ? 0 : WAIT_FIRST;
}

int cp_policy_worth_blocks(const CpPolicy *policy)
{
    return MAX(WORTH_BLOCKS, policy->trip_ns / TRIP_NS_PER_BLOCK);
}

static void adjust(CpPolicy *policy, uint64_t pc, bool paid)
{
    int64_t wait = cp_policy_wait(policy, pc);

    wait = paid ? wait / 4 : CLAMP(2 * wait, WAIT_FIRST, WAIT_MAX);
    policy->places[place_of(pc)] = (Place) { pc, wait };
    policy->last_paid = paid;
}

static bool has_paid(const CpStretch *stretch)
{
    return stretch->native_ns * TCG_SLOWDOWN +
           stretch->new_code * TCG_NS_PER_NEW_PAGE >
           stretch->ns + AFTERMATH_NS + stretch->trip_ns * AFTERMATH_TRIPS;
}

void cp_policy_learn(CpPolicy *policy, uint64_t pc, const CpStretch *stretch)
{
    if (stretch) {
        policy->trip_ns = stretch->trip_ns;
    }
    adjust(policy, pc, stretch && has_paid(stretch));
}

void cp_policy_missed(CpPolicy *policy, uint64_t pc, int64_t instructions,
                      bool by_syscall)
{
    int64_t worth = MAX(WORTH_INSTRUCTIONS,
                        policy->trip_ns * WORTH_PER_TRIP_NS);

    /* Or a loop that only the timer interrupts could stay in TCG for good. */
    if (!by_syscall) {
        worth = MIN(worth, TICK_INSTRUCTIONS);
    }
    if (instructions > worth) {
        adjust(policy, pc, true);
    }
}
