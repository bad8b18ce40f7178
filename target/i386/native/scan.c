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
#include "insn.h"

enum {
    /* Positions count from the start of the page before. */
    PAGE = 4096,
    FIRST = PAGE,
    END = 2 * PAGE,
    WINDOW = 3 * PAGE,

    LEAD_IN = 128,      /* bytes in which sweeps from anywhere come to agree */
    NEAR = 64,          /* bytes over which a sign of data casts doubt */
    FEW_SIGNS = 4,      /* as many as a page of unusual code may have */
    MANY_X87 = 16,      /* more than a small table would hold */
    LONG_HEAD = 5,      /* bytes of prefix and opcode that data seldom has */
    WIDEST_READ = 32,
    FUNCTION_ALIGN = 16,
    TRUSTED_RUN = 8,    /* plausible instructions that vouch for a branch */
    FLAG_STEPS = 64,    /* instructions in which a flag's reader is sought */
};

/* What is known about a position. */
enum {
    START       = 1 << 0,   /* a sweep has found an instruction here */
    CANDIDATE   = 1 << 1,   /* and it must trap, if it is one */
    SIGN        = 1 << 2,   /* of data */
    GARBAGE     = 1 << 3,   /* a strong sign: invalid, or zeros amid code */
    TARGET      = 1 << 4,   /* of a branch */
    ACCESSED    = 1 << 5,   /* relative to RIP */
    ADDRESSED   = 1 << 6,   /* likewise, but it may be a function */
    ROOT        = 1 << 7,   /* the target of a branch that is surely one */
    CODE        = 1 << 8,   /* reached from a root */
    INSIDE      = 1 << 9,   /* a later byte of such an instruction */
};

typedef struct Scanner {
    uint32_t features;
    int low, high;          /* the positions whose bytes are known */
    int settled;            /* before this, the starts are in doubt */
    int signs;
    bool has_candidates;
    bool provisional;
    uint8_t bytes[WINDOW + CP_INSN_READ];
    uint16_t marks[WINDOW + CP_INSN_READ];
    /* Positions still to visit.  Each comes here at most once a step. */
    uint16_t work[WINDOW];
    int pending;
} Scanner;

static void decode(const Scanner *s, int pos, CpInsn *insn)
{
    cp_insn_decode(s->features, s->bytes + pos, insn);
}

static bool on_page(int pos)
{
    return pos >= FIRST && pos < END;
}

static bool falls_through(const CpInsn *insn)
{
    return insn->flow != CP_FLOW_END && insn->flow != CP_FLOW_JUMP;
}

static bool is_call(const CpInsn *insn)
{
    return insn->flow == CP_FLOW_CALL || insn->flow == CP_FLOW_CALL_INDIRECT;
}

static bool is_implausible(const Scanner *s, int pos, const CpInsn *insn)
{
    return insn->odd || !(s->bytes[pos] | s->bytes[pos + 1]);
}

/* Where the distance of @insn leads, or -1 if that is out of sight. */
static int destination(const Scanner *s, int pos, const CpInsn *insn)
{
    int64_t to = (int64_t)pos + insn->length + insn->distance;
    bool seen = (to >= s->low) & (to < s->high) &
                (pos + insn->length <= s->high);

    return seen ? to : -1;
}

/* Has any position from @from up to @to one of @marks? */
static bool any(const Scanner *s, int from, int to, int marks)
{
    uint16_t found = 0;

    for (int pos = from; pos < to; pos++) {
        found |= s->marks[pos];
    }
    return found & marks;
}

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

static inline bool must_trap(Scanner *s, int pos, const CpInsn *insn)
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

static inline void consider(Scanner *s, int pos, const CpInsn *insn)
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
        s->signs += strong ? FEW_SIGNS + 1 : 1;
    }
}

/*
 * Decode from @pos up to @end, or until an earlier sweep is met.  Returns
 * where it has stopped.
 */
static int sweep(Scanner *s, int pos, int end)
{
    bool run_into = true;
    int plausible = 0;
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
        decode(s, pos, &insn);
        s->marks[pos] |= START;
        plausible++;
        if (unlikely(insn.odd) && pos + insn.head <= s->high) {
            note_sign(s, pos, insn.verdict == CP_INSN_INVALID);
            plausible = 0;
        }
        /* An int3 or hlt that nothing runs into is padding. */
        if (insn.verdict != CP_INSN_FAULTS || insn.odd || run_into) {
            consider(s, pos, &insn);
        }
        note_distance(s, pos, &insn, plausible > TRUSTED_RUN);
        run_into = insn.pads ? run_into
                             : falls_through(&insn) & !is_call(&insn);
        pos += insn.length;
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
                consider(s, pos, &insn);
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

static void reach(Scanner *s, int pos)
{
    if (pos >= 0 && pos < s->high && !(s->marks[pos] & CODE)) {
        s->marks[pos] |= CODE;
        s->work[s->pending++] = pos;
    }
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
        next = pos + insn.length;
        for (int i = pos + 1; i < next; i++) {
            s->marks[i] |= INSIDE;
        }
        consider(s, pos, &insn);
        if (insn.flow >= CP_FLOW_CALL) {
            reach(s, destination(s, pos, &insn));
        }
        /* Data may follow a call that never returns, or a system call. */
        if (falls_through(&insn) && insn.verdict != CP_INSN_INVALID &&
            !(s->marks[next] & (ACCESSED | ADDRESSED)) &&
            !(is_call(&insn) &&
              any(s, next, MIN(next + NEAR, WINDOW), SIGN | ACCESSED))) {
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
            consider(s, pos, &insn);
        }
    }
}

/* Does data come before @pos, and would it run into an invalid instruction? */
static bool is_data(const Scanner *s, int pos)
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

static bool is_x87(const Scanner *s, int pos)
{
    return (s->bytes[pos] & 0xf8) == 0xd8;
}

/* Does a candidate that is not known to be code look like it all the same? */
static bool seems_code(const Scanner *s, int pos, const CpInsn *insn,
                       bool has_x87)
{
    bool long_head = insn->head >= LONG_HEAD && !insn->odd;

    if (!(s->marks[pos] & START) ||
        any(s, pos - 2 * NEAR, pos + 2 * NEAR,
            (long_head ? GARBAGE : SIGN) | ACCESSED)) {
        return false;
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
                        any(s, pos - WIDEST_READ + 1, pos + 1, ACCESSED);
    } else if (marks & INSIDE) {
        return;
    } else if (!seems_code(s, pos, &insn, has_x87)) {
        /* What traps by itself can do without a patch. */
        if (insn.verdict < CP_INSN_FAULTS || pos + insn.head > s->high) {
            scan->unsafe |= !is_data(s, pos);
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
        s->signs += s->marks[pos] & ACCESSED ? FEW_SIGNS + 1 : 0;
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
    int next;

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

    /* No instruction can come before one at the very start. */
    s.settled = entry ? settle(&s, possible_heads(&s)) : FIRST;
    next = sweep(&s, s.settled, END);
    if (entry >= 0 && entry < PAGE) {
        s.work[s.pending++] = FIRST + entry;
        s.marks[FIRST + entry] |= ROOT;
    }
    sweep_strays(&s);
    if (entry && !before) {
        dismiss_tails(&s);
    }

    if (s.has_candidates || s.signs || any(&s, FIRST, END, ACCESSED)) {
        sweep(&s, s.low, FIRST);
        sweep(&s, next, s.high);
        sweep_strays(&s);
        judge_candidates(&s, scan);
    }
    scan->provisional = s.provisional;
}
