/*
 * Part of migration/savevm.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "checkpoint/exports.h"

void cp_savevm_foreach(CpSaveVMFunc *fn, void *data)
{
    SaveStateEntry *se;

    QTAILQ_FOREACH(se, &savevm_state.handlers, entry) {
        fn(se->idstr, se->instance_id, se->version_id, se->vmsd, se->ops,
           se->opaque, data);
    }
}
