/*
 * Finding the instructions of a page that the host's CPU must not run
 *
 * The guest reads a patched page as data too, so a patch must hit the first
 * byte of a real instruction and nothing else.  Code cannot be told from data
 * for certain, so this goes by evidence:
 *
 * 1. Sweep the page, from where the page before it says that an instruction
 *    starts.  Most pages have no candidate for a trap, and are done.
 * 2. Look for signs of data: odd instructions, bytes that an instruction here
 *    or on a neighbour reads, and branches into an instruction.  Without any,
 *    all candidates are patched.
 * 3. Otherwise a candidate is patched if it can be reached from known code, or
 *    is far from a few slight signs.  It is left alone if it lies amid invalid
 *    instructions.  Any other makes the page unsafe.
 *
 * Each step decodes an offset once, or looks a fixed distance from it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "sweep.h"

enum {
    DENSE = 48,         /* bytes from one sign to the next in a table */
    MANY_X87 = 16,      /* more than a small table would hold */
    LONG_HEAD = 5,      /* bytes of prefix and opcode that data seldom has */
    WIDEST_READ = 32,
    FUNCTION_ALIGN = 16,
    INT3 = 0xcc,
};

static void reach(Scanner *s, int pos)
{
    if (pos >= 0 && pos < s->high && !(s->marks[pos] & CODE)) {
        s->marks[pos] |= CODE;
        s->work[s->pending++] = pos;
    }
}

/* Padding or data may follow a call that never returns, or a system call. */
static bool may_end_code(const Scanner *s, int next, const CpInsn *insn)
{
    return (s->marks[next] & (ACCESSED | ADDRESSED)) ||
           (is_call(insn) &&
            (s->bytes[next] == INT3 ||
             any(s, next, MIN(next + NEAR, WINDOW), SIGN | ACCESSED)));
}

/* Mark all that can be reached from a root as code. */
static void trace_code(Scanner *s)
{
    CpInsn insn;

    for (int pos = s->low; pos < s->high; pos++) {
        if (s->marks[pos] & ROOT) {
            reach(s, pos);
        }
    }
    while (s->pending) {
        int pos = s->work[--s->pending], next;

        decode(s, pos, &insn);
        if (insn.verdict == CP_INSN_INVALID || is_zeros(s, pos)) {
            s->marks[pos] |= WRECK;
            continue;
        }
        next = pos + insn.length;
        for (int i = pos + 1; i < next; i++) {
            s->marks[i] |= INSIDE;
        }
        cp_sweep_consider(s, pos, &insn);
        if (insn.flow >= CP_FLOW_CALL) {
            reach(s, destination(s, pos, &insn));
        }
        if (falls_through(&insn) && !may_end_code(s, next, &insn)) {
            reach(s, next);
        }
    }
}

/* Code that follows data may start where the sweep is still out of step. */
static void look_after_data(Scanner *s)
{
    CpInsn insn;

    for (int start = FIRST; start < END; start += FUNCTION_ALIGN) {
        if (!any(s, start - NEAR, start, GARBAGE | ACCESSED)) {
            continue;
        }
        for (int pos = start; pos < MIN(start + NEAR, END) &&
             !(s->marks[pos] & (START | INSIDE)); pos += insn.length) {
            decode(s, pos, &insn);
            if (is_implausible(s, pos, &insn)) {
                break;
            }
            cp_sweep_consider(s, pos, &insn);
        }
    }
}

/* Do signs lead from @pos to garbage, with no room for a function between? */
static bool leads_to_garbage(const Scanner *s, int pos, int step)
{
    for (int gap = 0, i = 0; gap < DENSE && i < 4 * NEAR; i++, gap++) {
        int marks = s->marks[pos += step];

        if (marks & (CODE | GARBAGE)) {
            return !(marks & CODE);
        }
        gap = marks & SIGN ? 0 : gap;
    }
    return false;
}

/* Does data come before @pos, and would it run into an invalid instruction? */
static bool runs_into_garbage(const Scanner *s, int pos)
{
    int end = MIN(pos + 2 * NEAR, s->high - CP_INSN_MAX);
    CpInsn insn;

    if (!any(s, pos - 2 * NEAR, pos + 1, GARBAGE | ACCESSED | ADDRESSED)) {
        return false;
    }
    for (; pos < end; pos += insn.length) {
        decode(s, pos, &insn);
        if (insn.verdict == CP_INSN_INVALID) {
            return true;
        }
        if (insn.verdict != CP_INSN_FAULTS &&
            (!falls_through(&insn) || is_call(&insn))) {
            break;
        }
    }
    return false;
}

static bool is_data(const Scanner *s, int pos, const CpInsn *insn)
{
    return runs_into_garbage(s, pos) ||
           (!insn->solitary && leads_to_garbage(s, pos, -1) &&
            leads_to_garbage(s, pos, 1));
}

static bool is_x87(const Scanner *s, int pos)
{
    return (s->bytes[pos] & 0xf8) == 0xd8;
}

/* Does a candidate that is not known to be code look like it all the same? */
static bool seems_code(const Scanner *s, int pos, const CpInsn *insn,
                       bool has_x87)
{
    bool long_head = insn->head >= LONG_HEAD && !insn->odd;

    if (!(s->marks[pos] & START)) {
        return false;
    }
    if (any(s, pos - 2 * NEAR, pos + 2 * NEAR, SIGN | ACCESSED)) {
        return long_head && s->signs == 1;
    }
    if (long_head) {
        return true;
    }
    /* What a lea points at is a function, or else a table. */
    return s->signs <= FEW_SIGNS &&
           (!any(s, pos - NEAR + 1, pos + 1, ADDRESSED) || insn->solitary ||
            (has_x87 && is_x87(s, pos)));
}

static void judge(const Scanner *s, int pos, bool has_x87, CpScan *scan)
{
    int marks = s->marks[pos];
    CpInsn insn;

    decode(s, pos, &insn);
    if (marks & CODE) {
        scan->unsafe |= (marks & INSIDE) ||
                        any(s, pos - 2 * NEAR, pos + 2 * NEAR, WRECK) ||
                        any(s, pos - WIDEST_READ + 1, pos + 1, ACCESSED);
    } else if (marks & INSIDE) {
        return;
    } else if (!seems_code(s, pos, &insn, has_x87)) {
        /* What traps by itself can do without a patch. */
        if ((insn.verdict < CP_INSN_FAULTS && !insn.senseless) ||
            pos + insn.head > s->high) {
            scan->unsafe |= !is_data(s, pos, &insn);
        }
        return;
    }
    scan->traps[scan->count++] = pos - FIRST;
}

static void judge_candidates(Scanner *s, CpScan *scan)
{
    int x87 = 0;

    trace_code(s);
    look_after_data(s);
    for (int pos = FIRST; pos < END; pos++) {
        x87 += (s->marks[pos] & CANDIDATE) && is_x87(s, pos);
    }
    for (int pos = FIRST; pos < END; pos++) {
        if (s->marks[pos] & CANDIDATE) {
            judge(s, pos, x87 >= MANY_X87, scan);
        }
    }
}

static void copy_page(uint8_t *to, const uint8_t *from)
{
    if (from) {
        memcpy(to, from, PAGE);
    } else {
        memset(to, 0, PAGE);
    }
}

void cp_scan_page(const CpIsa *isa, const uint8_t *before, const uint8_t *page,
                  const uint8_t *after, int entry, CpScan *scan)
{
    Scanner s;

    s.features = cp_insn_features(isa);
    s.low = before ? 0 : FIRST;
    s.high = after ? WINDOW : END;
    s.signs = s.pending = 0;
    s.has_candidates = s.provisional = false;
    copy_page(s.bytes, before);
    copy_page(s.bytes + FIRST, page);
    copy_page(s.bytes + END, after);
    memset(s.bytes + WINDOW, 0, CP_INSN_READ);
    memset(s.marks, 0, sizeof(s.marks));
    scan->count = 0;
    scan->unsafe = false;

    cp_sweep_page(&s, entry);
    if (s.has_candidates || s.signs) {
        cp_sweep_neighbours(&s);
        judge_candidates(&s, scan);
    }
    scan->provisional = s.provisional;
}
