/*
 * Decoding a page from start to end, and noting candidates and signs of data
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "sweep.h"

enum {
    LEAD_IN = 128,      /* bytes in which sweeps from anywhere come to agree */
    TRUSTED_RUN = 8,    /* plausible instructions that vouch for a branch */
    FLAG_STEPS = 64,    /* instructions in which a flag's reader is sought */
};

/* May one of @flags be read from @pos on, before it is written? */
static bool flags_are_read(const Scanner *s, int pos, int flags, int *steps)
{
    CpInsn insn;

    while (flags && pos >= 0 && pos < s->high && (*steps)-- > 0) {
        decode(s, pos, &insn);
        /* A trap ends the stretch, and the log then has the flags. */
        if (insn.verdict != CP_INSN_NATIVE || pos + insn.head > s->high) {
            return false;
        }
        if (insn.reads & flags) {
            return true;
        }
        flags &= ~insn.writes;
        if (insn.flow == CP_FLOW_NEXT) {
            pos += insn.length;
        } else if (insn.flow < CP_FLOW_CALL) {
            return false;
        } else if (insn.flow == CP_FLOW_BRANCH &&
                   flags_are_read(s, pos + insn.length, flags, steps)) {
            return true;
        } else {
            pos = destination(s, pos, &insn);
        }
    }
    return false;
}

static bool must_trap(Scanner *s, int pos, const CpInsn *insn)
{
    /* No native instruction reads AF. */
    int flags = insn->undefined & ~CP_AF, steps = FLAG_STEPS;

    if (pos + insn->head > s->high) {
        s->provisional = true;
        return true;
    }
    return insn->verdict != CP_INSN_NATIVE ||
           (flags && flags_are_read(s, pos + insn->length, flags, &steps));
}

void cp_sweep_consider(Scanner *s, int pos, const CpInsn *insn)
{
    if (on_page(pos) && must_trap(s, pos, insn)) {
        s->marks[pos] |= CANDIDATE;
        s->has_candidates = true;
    }
}

static void note_distance(Scanner *s, int pos, const CpInsn *insn, bool trusted)
{
    int to = destination(s, pos, insn);

    if ((to < 0) | !(insn->reference | (insn->flow >= CP_FLOW_CALL))) {
        return;
    }
    if (insn->reference) {
        s->marks[to] |= insn->reference == CP_REF_ACCESS ? ACCESSED : ADDRESSED;
        if (insn->reference == CP_REF_ACCESS && on_page(to)) {
            s->signs += STRONG;
        }
        return;
    }
    if (on_page(to) && !(s->marks[to] & (TARGET | START))) {
        s->work[s->pending++] = to;
    }
    /* Data is full of short branches, but a long one seldom lands nearby. */
    s->marks[to] |= TARGET | (trusted && insn->length >= 5 ? ROOT : 0);
}

static void note_sign(Scanner *s, int pos, bool strong)
{
    s->marks[pos] |= strong ? SIGN | GARBAGE : SIGN;
    if (pos >= FIRST - NEAR && pos < END + NEAR) {
        s->signs += strong ? STRONG : 1;
    }
}

/*
 * Decode from @pos up to @end, or until an earlier sweep is met.  Returns
 * where it has stopped.
 */
static int sweep(Scanner *s, int pos, int end)
{
    bool run_into = true;
    int plausible = 0, length;
    CpInsn insn;

    while (pos < end && !(s->marks[pos] & START)) {
        if (unlikely(!s->bytes[pos]) && (!run_into || !s->bytes[pos + 1])) {
            int first = pos;

            while (pos < end && !s->bytes[pos]) {
                s->marks[pos++] |= START;
            }
            /* Linkers fill the gaps between aligned sections with zeros. */
            if (pos < end && (run_into || pos % 4)) {
                note_sign(s, first, true);
                plausible = 0;
            }
            continue;
        }
        length = decode(s, pos, &insn);
        s->marks[pos] |= START;
        plausible++;
        if (unlikely(insn.odd) && pos + insn.head <= s->high) {
            note_sign(s, pos, insn.verdict >= CP_INSN_FAULTS);
            plausible = 0;
        }
        /* An int3 or hlt that nothing runs into is padding. */
        if (insn.verdict != CP_INSN_FAULTS || insn.odd || run_into) {
            cp_sweep_consider(s, pos, &insn);
        }
        note_distance(s, pos, &insn, plausible > TRUSTED_RUN);
        run_into = insn.pads ? run_into
                             : falls_through(&insn) & !is_call(&insn);
        pos += length;
    }
    return pos;
}

/* Sweep from each target that the sweeps so far have missed. */
static void sweep_strays(Scanner *s)
{
    while (s->pending) {
        int pos = s->work[--s->pending];

        if (s->marks[pos] & START) {
            continue;
        }
        /* glibc jumps over a lock prefix while it has only one thread. */
        if (pos >= s->settled &&
            !(s->bytes[pos - 1] == 0xf0 && (s->marks[pos - 1] & START))) {
            note_sign(s, pos, false);
        }
        sweep(s, pos, END);
    }
}

/* The offsets at which the page's first instruction may start, as a mask. */
static unsigned possible_heads(const Scanner *s)
{
    unsigned heads = (1 << CP_INSN_MAX) - 1, after_data = 0;
    CpInsn insn;

    if (s->low == FIRST) {
        return heads;
    }
    for (int pos = FIRST - LEAD_IN; pos < FIRST; pos++, heads >>= 1) {
        if (heads & 1) {
            decode(s, pos, &insn);
            after_data |= heads == 1 && pos >= FIRST - NEAR &&
                          is_implausible(s, pos, &insn);
            heads |= 1 << insn.length;
        }
    }
    return heads | after_data;
}

/*
 * Follow all @heads at once, and drop those that meet an odd instruction.
 * Returns the position from which on they agree.
 */
static int settle(Scanner *s, unsigned heads)
{
    int pos = FIRST;
    CpInsn insn;

    for (; heads != 1 && pos < END; pos++, heads >>= 1) {
        if (heads & 1) {
            decode(s, pos, &insn);
            if (!is_implausible(s, pos, &insn)) {
                heads |= 1 << insn.length;
                cp_sweep_consider(s, pos, &insn);
            }
        }
    }
    return pos;
}

/*
 * The tail of an instruction often looks like x87, MMX or an unknown VEX
 * opcode.  Real ones come in company, so on a page without other candidates
 * they are taken for tails, until the page before shows what they are.
 */
static void dismiss_tails(Scanner *s)
{
    CpInsn insn;

    s->provisional = true;
    for (int pos = s->settled; pos < END - CP_INSN_MAX; pos++) {
        if (s->marks[pos] & CANDIDATE) {
            decode(s, pos, &insn);
            if (insn.verdict == CP_INSN_TRAP && !insn.solitary) {
                return;
            }
        }
    }
    for (int pos = FIRST; pos < s->settled; pos++) {
        if ((s->marks[pos] & (CANDIDATE | START)) == CANDIDATE) {
            decode(s, pos, &insn);
            s->marks[pos] &= insn.solitary ? ~0 : ~CANDIDATE;
        }
    }
    s->has_candidates = any(s, FIRST, END, CANDIDATE);
}

void cp_sweep_page(Scanner *s, int entry)
{
    /* No instruction can come before one at the very start. */
    s->settled = entry ? settle(s, possible_heads(s)) : FIRST;
    s->next_page = sweep(s, s->settled, END);
    if (entry >= 0 && entry < PAGE) {
        s->work[s->pending++] = FIRST + entry;
        s->marks[FIRST + entry] |= ROOT;
    }
    sweep_strays(s);
    if (entry && s->low == FIRST) {
        dismiss_tails(s);
    }
}

void cp_sweep_neighbours(Scanner *s)
{
    sweep(s, s->low, FIRST);
    sweep(s, s->next_page, s->high);
    sweep_strays(s);
}
