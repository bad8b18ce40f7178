/*
 * What a scan has found out about a page and its neighbours
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_NATIVE_SWEEP_H
#define CP_NATIVE_SWEEP_H

#include "insn.h"

enum {
    /* Positions count from the start of the page before. */
    PAGE = 4096,
    FIRST = PAGE,
    END = 2 * PAGE,
    WINDOW = 3 * PAGE,

    NEAR = 64,          /* bytes over which a sign of data casts doubt */
    FEW_SIGNS = 4,      /* as many as a page of unusual code may have */
    STRONG = FEW_SIGNS + 1,     /* the weight of a strong one */
};

/* What is known about a position. */
enum {
    START       = 1 << 0,   /* a sweep has found an instruction here */
    CANDIDATE   = 1 << 1,   /* and it must trap, if it is one */
    SIGN        = 1 << 2,   /* of data */
    GARBAGE     = 1 << 3,   /* a strong sign: a fault, or zeros amid code */
    TARGET      = 1 << 4,   /* of a branch */
    ACCESSED    = 1 << 5,   /* relative to RIP */
    ADDRESSED   = 1 << 6,   /* likewise, but it may be a function */
    ROOT        = 1 << 7,   /* the target of a branch that is surely one */
    CODE        = 1 << 8,   /* reached from a root */
    INSIDE      = 1 << 9,   /* a later byte of such an instruction */
    WRECK       = 1 << 10,  /* garbage that was reached too: a root is false */
};

typedef struct Scanner {
    uint32_t features;
    int low, high;          /* the positions whose bytes are known */
    int settled;            /* before this, the starts are in doubt */
    int next_page;          /* where the sweep has left the page */
    int signs;              /* of data, by their weight */
    bool has_candidates;
    bool provisional;
    uint8_t bytes[WINDOW + CP_INSN_READ];
    uint16_t marks[WINDOW + CP_INSN_READ];
    /* Positions still to visit.  Each comes here at most once a step. */
    uint16_t work[WINDOW];
    int pending;
} Scanner;

static inline int decode(const Scanner *s, int pos, CpInsn *insn)
{
    return cp_insn_decode(s->features, s->bytes + pos, insn);
}

static inline bool on_page(int pos)
{
    return pos >= FIRST && pos < END;
}

static inline bool falls_through(const CpInsn *insn)
{
    return insn->flow != CP_FLOW_END && insn->flow != CP_FLOW_JUMP;
}

static inline bool is_call(const CpInsn *insn)
{
    return insn->flow == CP_FLOW_CALL || insn->flow == CP_FLOW_CALL_INDIRECT;
}

static inline bool is_zeros(const Scanner *s, int pos)
{
    return !(s->bytes[pos] | s->bytes[pos + 1]);
}

static inline bool is_implausible(const Scanner *s, int pos, const CpInsn *insn)
{
    return insn->odd || is_zeros(s, pos);
}

/* Where the distance of @insn leads, or -1 if that is out of sight. */
static inline int destination(const Scanner *s, int pos, const CpInsn *insn)
{
    int64_t to = (int64_t)pos + insn->length + insn->distance;
    bool seen = (to >= s->low) & (to < s->high) &
                (pos + insn->length <= s->high);

    return seen ? to : -1;
}

/* Has any position from @from up to @to one of @marks? */
static inline bool any(const Scanner *s, int from, int to, int marks)
{
    uint16_t found = 0;

    for (int pos = from; pos < to; pos++) {
        found |= s->marks[pos];
    }
    return found & marks;
}

/* Mark the page's instructions, as cp_scan_page() was asked to. */
void cp_sweep_page(Scanner *s, int entry);
/* Then mark those of its neighbours, which may refer to it. */
void cp_sweep_neighbours(Scanner *s);
/* Make @insn, at @pos, a candidate if it is on the page and must trap. */
void cp_sweep_consider(Scanner *s, int pos, const CpInsn *insn);

#endif
