/*
 * Stand-ins for what a build leaves out
 *
 * As with QEMU's own stubs, the linker takes a file of this folder only if
 * nothing else defines the names that are asked for.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_STUBS_STUB_H
#define CP_STUBS_STUB_H

#include "cp/checkpoint/engine/capture.h"
#include "cp/checkpoint/engine/load.h"
#include "qapi/error.h"

/* Define a function that does nothing but return the value that follows. */
#define STUB(prototype, ...) prototype { return __VA_ARGS__; }

static inline bool stub_refuse(const char *what, Error **errp)
{
    error_setg(errp, "This QEMU was built without %s", what);
    return false;
}

#endif
