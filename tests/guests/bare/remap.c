/*
 * A guest that changes its page tables at every level, and rolls itself back.
 *
 * Each frame holds its own number, so a read shows where an address leads.
 * Ring 3 cannot flush the TLB.  So the guest trusts only reads through entries
 * that it has not changed since the rollback, or that were not present.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include "../../../guest/port.h"
#include "boot.h"

#define PORT_ADDRESS    0xe0000000
#define SHARED_ADDRESS  0xe0100000
#define LEVELS          4
#define ENTRIES         512
#define FRAMES          16
#define PTE             0x67            /* dirty, accessed, user, writable */

/* Each level's table has these entries.  Entry 0 leads to the next lower. */
enum { EVEN = 2, ODD, FRESH };

/* The processor reads what the guest writes here, so they are volatile. */
typedef volatile uint64_t Word;
typedef Word Page[ENTRIES] __attribute__((aligned(4096)));

static Page lower_tables[LEVELS - 1];
/* Level 0 is the frames.  Entry 0 of each other page leads to the one below. */
static Page chains[LEVELS][FRAMES];

static Word *const port = (uint64_t *)PORT_ADDRESS;
static Word *const shared = (uint64_t *)SHARED_ADDRESS;

static void ask_port(uint64_t command)
{
    port[CP_PORT_COMMAND / 8] = command;
    while (port[CP_PORT_STATUS / 8] == CP_PORT_BUSY) {
        continue;
    }
}

static void map(int level, int entry, int frame)
{
    Word *table = level == LEVELS - 1 ? pml4 : lower_tables[level];

    table[entry] = (uint64_t)chains[level][frame] | PTE;
}

static uint64_t look(int level, uint64_t entry)
{
    uint64_t base = level == LEVELS - 1 ? 0 : 1ul << 39;

    return *(Word *)(base + (entry << (12 + 9 * level)));
}

static void build_tables(void)
{
    pml4[1] = (uint64_t)lower_tables[LEVELS - 2] | PTE;
    for (int level = 0; level < LEVELS; level++) {
        for (int i = 0; i < FRAMES; i++) {
            chains[level][i][0] = level ? (uint64_t)chains[level - 1][i] | PTE
                                        : (uint64_t)i;
        }
        if (level && level < LEVELS - 1) {
            lower_tables[level][0] = (uint64_t)lower_tables[level - 1] | PTE;
        }
        map(level, EVEN, 0);
        map(level, ODD, 0);
    }
}

/* The shared buffer counts the rounds, and has a bit for each wrong level. */
void guest_main(void)
{
    build_tables();
    while (port[CP_PORT_ID / 8] != CP_PORT_MAGIC) {
        __builtin_ia32_pause();
    }
    ask_port(CP_PORT_CHECKPOINT);
    for (int level = 0; level < LEVELS; level++) {
        uint64_t round = shared[0], frame = 1 + round % (FRAMES - 1);
        int kept = round % 2 ? ODD : EVEN, changed = round % 2 ? EVEN : ODD;

        shared[1] |= (look(level, kept) != 0) << level;
        map(level, FRESH, frame);
        shared[1] |= (look(level, FRESH) != frame) << level;
        map(level, changed, frame);
        look(level, changed);
    }
    shared[0]++;
    ask_port(CP_PORT_ROLLBACK);
    for (;;) {
        __builtin_ia32_pause();
    }
}
