/*
 * A VM of two parts and one feature, for the real engine to work on
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_TESTS_ENGINE_FAKE_H
#define CP_TESTS_ENGINE_FAKE_H

#include "cp/checkpoint/engine/capture.h"
#include "cp/checkpoint/engine/load.h"
#include "system/runstate.h"

typedef struct Fake {
    RunState state;
    bool migrating;
    int value; /* all that the part "a" saves and loads */

    /* What the parts do */
    const char *fail_at; /* a step such as "b.freeze", which fails once */
    const char *act_at; /* a step in which @act is called, once */
    void (*act)(void);
    const int64_t *measures; /* of "a" in turn; the last, a 0, is not used */
    int outdated; /* how many times "b" says so */
    bool skip_reset;
    const CpProtocol *protocol; /* for the feature to set, or NULL */
    bool block_start;
    bool forbid_overlap;

    /* What has happened */
    GString *steps;
    CpLoadKind kind;
    int session_uses; /* what the session's state had counted when it ended */
} Fake;

extern Fake fake;

/* A paused VM that has run, with no step to its name. */
void fake_reset(void);
/* The steps since the last call, separated by spaces; good until the next. */
const char *fake_steps(void);

#endif
