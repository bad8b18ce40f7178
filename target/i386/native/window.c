/*
 * Judging an instruction together with those that follow it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "window.h"

/* The instructions in which the reader of an undefined flag is sought */
#define FLAG_STEPS 64

/* May one of @flags be read from @pos on, before it is written? */
static bool flags_are_read(const CpWindow *w, int pos, int flags, int *steps)
{
    CpInsn insn;

    while (flags && pos >= 0 && pos < w->high && (*steps)-- > 0) {
        cp_window_decode(w, pos, &insn);
        /* The stretch ends before that, and the log then has the flags. */
        if (insn.verdict != CP_INSN_NATIVE || pos + insn.head > w->high) {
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
                   flags_are_read(w, pos + insn.length, flags, steps)) {
            return true;
        } else {
            pos = cp_window_target(w, pos, &insn);
        }
    }
    return false;
}

bool cp_window_needs_tcg(const CpWindow *w, int pos, const CpInsn *insn)
{
    /* No native instruction reads AF. */
    int flags = insn->undefined & ~CP_AF, steps = FLAG_STEPS;

    return insn->verdict == CP_INSN_TCG ||
           flags_are_read(w, pos + insn->length, flags, &steps);
}
