/*
 * Finding out whether the host's CPU may run a page of code
 *
 * The page is swept: decoded from its first instruction to its end, and then
 * from each target of a branch that this has passed over.  Data amid the code
 * puts a sweep out of step, so where there is a sign of any, more starts are
 * tried.  To take data for an instruction costs only speed.
 *
 * Each step decodes an offset once, or looks a fixed distance from it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "window.h"

enum {
    /* Positions count from the start of the page before. */
    PAGE = CP_PAGE,
    FIRST = PAGE,
    END = 2 * PAGE,
    WINDOW = 3 * PAGE,

    LEAD_IN = 128,      /* bytes in which sweeps from anywhere come to agree */
    NEAR = 64,          /* bytes over which a sign of data casts doubt */
    FUNCTION_ALIGN = 16,
};

/* What is known about a position. */
enum {
    START   = 1 << 0,   /* a sweep has found an instruction here */
    TARGET  = 1 << 1,   /* of a branch */
    DATA    = 1 << 2,   /* an odd instruction, or zeros amid code */
};

typedef struct Scanner {
    CpWindow window;
    bool has_data;
    CpScan result;
    uint8_t bytes[WINDOW + CP_INSN_READ];
    uint8_t marks[WINDOW + CP_INSN_READ];
    uint16_t targets[PAGE]; /* still to sweep from */
    int pending;
} Scanner;

static int decode(const Scanner *s, int pos, CpInsn *insn)
{
    return cp_window_decode(&s->window, pos, insn);
}

static bool on_page(int pos)
{
    return pos >= FIRST && pos < END;
}

static bool is_implausible(const Scanner *s, int pos, const CpInsn *insn)
{
    return insn->odd || !(s->bytes[pos] | s->bytes[pos + 1]);
}

static void judge(Scanner *s, int pos, const CpInsn *insn)
{
    if (pos + insn->head > s->window.high) {
        s->result.open_end = true;
    } else {
        s->result.refused |= cp_window_needs_tcg(&s->window, pos, insn);
    }
}

static void add_target(Scanner *s, int pos)
{
    if (on_page(pos) && !(s->marks[pos] & (TARGET | START))) {
        s->marks[pos] |= TARGET;
        s->targets[s->pending++] = pos;
    }
}

static void note_data(Scanner *s, int pos)
{
    s->marks[pos] |= DATA;
    s->has_data = true;
}

/*
 * Decode from @pos up to @end, or until an earlier sweep is met.  Returns
 * where it has stopped.
 */
static int sweep(Scanner *s, int pos, int end)
{
    bool run_into = true;
    CpInsn insn;

    while (pos < end && !(s->marks[pos] & START)) {
        /* Linkers fill the gaps between aligned sections with zeros. */
        if (unlikely(!s->bytes[pos]) && (!run_into || !s->bytes[pos + 1])) {
            while (pos < end && !s->bytes[pos]) {
                s->marks[pos++] |= START;
            }
            if (pos < end && (run_into || pos % 4)) {
                note_data(s, pos);
            }
            continue;
        }
        decode(s, pos, &insn);
        s->marks[pos] |= START;
        if (unlikely(insn.odd)) {
            note_data(s, pos);
        }
        if (on_page(pos)) {
            judge(s, pos, &insn);
        }
        if (insn.flow >= CP_FLOW_CALL) {
            add_target(s, cp_window_target(&s->window, pos, &insn));
        }
        if (!insn.pads) {
            run_into = insn.flow == CP_FLOW_NEXT || insn.flow == CP_FLOW_BRANCH;
        }
        pos += insn.length;
    }
    return pos;
}

static void sweep_targets(Scanner *s)
{
    while (s->pending) {
        sweep(s, s->targets[--s->pending], END);
    }
}

/* The offsets at which the page's first instruction may start, as a mask. */
static unsigned possible_heads(const Scanner *s)
{
    unsigned heads = (1 << CP_INSN_MAX) - 1, after_data = 0;
    CpInsn insn;

    if (s->window.low == FIRST) {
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
 * Follow all possible heads at once, and drop those that meet an odd
 * instruction.  Returns the position from which on they agree.
 */
static int settle(Scanner *s)
{
    unsigned heads = possible_heads(s);
    bool guessing = s->window.low == FIRST;
    int pos = FIRST;
    CpInsn insn;

    s->result.guessed_start = guessing;
    for (; heads != 1 && pos < END; pos++, heads >>= 1) {
        if (!(heads & 1)) {
            continue;
        }
        decode(s, pos, &insn);
        if (is_implausible(s, pos, &insn)) {
            continue;
        }
        heads |= 1 << insn.length;
        /*
         * The tail of an instruction often looks like x87, MMX or an unknown
         * VEX opcode.  Real ones come in company, which the sweep will find.
         */
        if (!guessing || insn.solitary) {
            judge(s, pos, &insn);
        }
    }
    return pos;
}

/* A function that follows data may start where the sweep is out of step. */
static void look_after_data(Scanner *s)
{
    int last_data = 0;
    CpInsn insn;

    for (int start = FIRST - NEAR; start < END; start++) {
        if (s->marks[start] & DATA) {
            last_data = start;
        }
        if (start < FIRST || start % FUNCTION_ALIGN ||
            start > last_data + NEAR) {
            continue;
        }
        for (int pos = start; pos < MIN(start + NEAR, END) &&
             !(s->marks[pos] & START); pos += insn.length) {
            decode(s, pos, &insn);
            if (is_implausible(s, pos, &insn)) {
                break;
            }
            judge(s, pos, &insn);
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

CpScan cp_scan_page(const CpIsa *isa, const uint8_t *before,
                    const uint8_t *page, const uint8_t *after, int entry)
{
    int next_page;
    Scanner s;

    s.window = (CpWindow) {
        cp_insn_features(isa), s.bytes, before ? 0 : FIRST, after ? WINDOW : END
    };
    s.has_data = false;
    s.result = (CpScan) {};
    s.pending = 0;
    copy_page(s.bytes, before);
    copy_page(s.bytes + FIRST, page);
    copy_page(s.bytes + END, after);
    memset(s.bytes + WINDOW, 0, CP_INSN_READ);
    memset(s.marks, 0, sizeof(s.marks));

    /* No instruction can come before one at the very start. */
    next_page = sweep(&s, entry ? settle(&s) : FIRST, END);
    add_target(&s, FIRST + entry);
    sweep_targets(&s);
    if (s.has_data && !s.result.refused) {
        /* The neighbours may call a function that lies right after it. */
        sweep(&s, s.window.low, FIRST);
        sweep(&s, next_page, s.window.high);
        sweep_targets(&s);
        look_after_data(&s);
    }
    return s.result;
}
