/*
 * What the bare guest reports, at fixed addresses.  tests/rig/bare.py reads it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#ifndef BARE_MAILBOX_H
#define BARE_MAILBOX_H

#include <stdint.h>

#define MAILBOX_ADDRESS 0x200000
#define GAPS_ADDRESS    0x800000        /* one ring a vCPU, back to back */
#define GAPS_PER_CPU    65536
#define MAX_CPUS        8

enum { STATE_BOOTING, STATE_FILLING, STATE_RUNNING, STATE_DONE };

typedef struct Gap {
    uint64_t start;                     /* both in TSC ticks */
    uint64_t length;
} Gap;

/* Written by one vCPU only, and a cache line long. */
typedef struct CpuReport {
    uint64_t rounds;
    uint64_t writes;
    uint64_t mismatches;
    uint64_t sse_mismatches;
    uint64_t tsc;
    uint64_t tsc_backwards;
    uint64_t gaps;                      /* ever seen; the ring has the newest */
    uint64_t unused;
} CpuReport;

typedef struct Mailbox {
    uint64_t state;
    uint64_t checksum;                  /* valid in STATE_DONE */
    uint64_t cpus;
    uint64_t unused[5];
    CpuReport cpu[MAX_CPUS];
} Mailbox;

#endif
