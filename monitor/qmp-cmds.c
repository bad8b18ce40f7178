/*
 * QMP commands
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/sim.h"
#include "cp/checkpoint/engine/engine.h"
#include "qapi/qapi-commands-checkpoint.h"
#include "qapi/qapi-commands-checkpoint-group.h"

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

void qmp_cancel_run_to_cp(Error **errp)
{
    cp_sim_cancel(errp);
}

CpStatus *qmp_query_cp(Error **errp)
{
    return cp_status();
}

CpArmed * coroutine_fn qmp_arm_cp(CpArmOptions *opts, Error **errp)
{
    CpRequest req = { .type = CP_REQUEST_ARM, .arm = opts };

    return cp_co_submit_and_wait(&req, errp)
           ? g_memdup2(&(CpArmed) { req.id }, sizeof(CpArmed)) : NULL;
}

void coroutine_fn qmp_freeze_cp(CpFreezeOptions *opts, Error **errp)
{
    CpRequest req = { .type = CP_REQUEST_FREEZE, .freeze = opts };

    cp_co_submit_and_wait(&req, errp);
}

CpMember * coroutine_fn qmp_prepare_cp(Error **errp)
{
    g_autoptr(CpMember) member = g_new0(CpMember, 1);
    CpRequest req = { .type = CP_REQUEST_PREPARE, .prepared = member };

    return cp_co_submit_and_wait(&req, errp) ? g_steal_pointer(&member) : NULL;
}

CpCommitted * coroutine_fn qmp_commit_cp(CpCommitOptions *opts, Error **errp)
{
    CpRequest req = { .type = CP_REQUEST_COMMIT, .commit = opts };

    return cp_co_submit_and_wait(&req, errp)
           ? g_memdup2(&(CpCommitted) { req.id }, sizeof(CpCommitted)) : NULL;
}

void coroutine_fn qmp_abort_cp(bool has_epoch, int64_t epoch, Error **errp)
{
    CpRequest req = { .type = CP_REQUEST_ABORT, .epoch = epoch };

    cp_co_submit_and_wait(&req, errp);
}
