/*
 * Judging an instruction together with those that follow it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_NATIVE_WINDOW_H
#define CP_NATIVE_WINDOW_H

#include "insn.h"

#define CP_PAGE 4096

typedef struct CpWindow {
    uint32_t features;
    const uint8_t *bytes; /* CP_INSN_READ more than are known */
    int low, high; /* the positions whose bytes are known */
} CpWindow;

static inline int cp_window_decode(const CpWindow *w, int pos, CpInsn *insn)
{
    return cp_insn_decode(w->features, w->bytes + pos, insn);
}

/* Where the branch @insn leads, or -1 if that is out of sight. */
static inline int cp_window_target(const CpWindow *w, int pos,
                                   const CpInsn *insn)
{
    int64_t to = (int64_t)pos + insn->length + insn->distance;
    bool seen = (to >= w->low) & (to < w->high) &
                (pos + insn->length <= w->high);

    return seen ? to : -1;
}

/* Would @insn neither trap nor do what TCG does, as far as later ones see? */
bool cp_window_needs_tcg(const CpWindow *w, int pos, const CpInsn *insn);

#endif
