/*
 * The end of a stretch, as the replay log has it
 *
 * A stretch takes no input, so its future follows from the registers and the
 * memory alone.  A landmark has enough of them that no earlier moment of the
 * stretch can match, unless the program is then in the very same state and
 * spins.  docs/store-format.md has the bytes.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_NATIVE_LANDMARK_H
#define CP_NATIVE_LANDMARK_H

#include "state.h"

typedef enum CpStretchEnd {
    CP_AT_FAULT, /* the first exception */
    CP_AT_TRAP, /* an instruction at which stretches always end */
    CP_AT_SYSCALL, /* the same, but RCX and R11 are set and not compared */
    CP_AT_ANY, /* some other instruction */
    CP_AT__MAX,
} CpStretchEnd;

/* The low bits of an address of pages are their number, less one. */
#define CP_RUN_PAGES_MAX TARGET_PAGE_SIZE

/* The word at a physical address, or the hash of a run of pages */
typedef struct CpCheck {
    uint64_t address;
    uint64_t value;
} CpCheck;

typedef struct CpLandmark {
    CpStretchEnd end;
    uint32_t ns; /* of the guest's time */

    /* Compared */
    uint64_t pc;
    uint64_t regs[CPU_NB_REGS];
    uint64_t vectors; /* a hash */
    GArray *words; /* they only spare most moments the hashing of pages */
    GArray *pages;

    /* Set, since some of their bits vary between CPUs */
    uint32_t flags;
    uint32_t mxcsr;
} CpLandmark;

void cp_landmark_init(CpLandmark *mark);
void cp_landmark_clear(CpLandmark *mark);

/* Log it, or read what follows its event; false if that is malformed. */
void cp_landmark_put(const CpLandmark *mark);
bool cp_landmark_get(CpLandmark *mark);

uint64_t cp_page_hash(const void *page);

/* The hash of a run starts as 0, and takes in each page's in turn. */
static inline uint64_t cp_run_hash(uint64_t so_far, uint64_t page_hash)
{
    return rol64(so_far, 1) * 0x9e3779b97f4a7c15 + page_hash;
}

#endif
