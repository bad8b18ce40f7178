/*
 * QMP commands
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/engine.h"
#include "qapi/qapi-commands-checkpoint.h"

void coroutine_fn qmp_start_cp(CpStartOptions *opts, Error **errp)
{
    CpRequest req = { .type = CP_REQUEST_START, .start = opts };

    cp_co_submit_and_wait(&req, errp);
}

CpTaken * coroutine_fn qmp_take_cp(CpTakeOptions *opts, Error **errp)
{
    CpRequest req = { .type = CP_REQUEST_TAKE, .take = opts };
    CpTaken *taken = NULL;

    if (cp_co_submit_and_wait(&req, errp)) {
        taken = g_new(CpTaken, 1);
        taken->id = req.id;
    }
    return taken;
}

void coroutine_fn qmp_stop_cp(Error **errp)
{
    CpRequest req = { .type = CP_REQUEST_STOP };

    cp_co_submit_and_wait(&req, errp);
}

void coroutine_fn qmp_load_cp(CpLoadOptions *opts, Error **errp)
{
    CpRequest req = { .type = CP_REQUEST_LOAD, .load = opts };

    cp_co_submit_and_wait(&req, errp);
}

void coroutine_fn qmp_set_cp(CpSetOptions *opts, Error **errp)
{
    CpRequest req = { .type = CP_REQUEST_SET, .set = opts };

    cp_co_submit_and_wait(&req, errp);
}

void coroutine_fn qmp_run_to_cp(CpRunOptions *opts, Error **errp)
{
    CpRequest req = { .type = CP_REQUEST_RUN_TO, .run_to = opts };

    cp_co_submit_and_wait(&req, errp);
}

CpStatus *qmp_query_cp(Error **errp)
{
    return cp_status();
}
