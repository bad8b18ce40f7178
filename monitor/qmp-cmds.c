/*
 * QMP commands
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/group.h"
#include "checkpoint/sim.h"
#include "cp/checkpoint/engine/engine.h"
#include "qapi/qapi-commands-checkpoint.h"
#include "qapi/qapi-commands-checkpoint-group.h"

/* Submit a request and wait.  @id, unless NULL, gets the answer's id. */
static bool coroutine_fn ask(CpServeFunc *serve, void *options, int64_t *id,
                             Error **errp)
{
    CpRequest req = { .serve = serve, .options = options };
    bool ok = cp_co_submit_and_wait(&req, errp);

    if (id) {
        *id = req.id;
    }
    return ok;
}

void coroutine_fn qmp_start_cp(CpStartOptions *opts, Error **errp)
{
    ask(cp_serve_start, opts, NULL, errp);
}

CpTaken * coroutine_fn qmp_take_cp(CpTakeOptions *opts, Error **errp)
{
    g_autoptr(CpTaken) taken = g_new(CpTaken, 1);

    return ask(cp_serve_take, opts, &taken->id, errp) ? g_steal_pointer(&taken)
                                                      : NULL;
}

void coroutine_fn qmp_stop_cp(Error **errp)
{
    ask(cp_serve_stop, NULL, NULL, errp);
}

void coroutine_fn qmp_load_cp(CpLoadOptions *opts, Error **errp)
{
    ask(cp_serve_load, opts, NULL, errp);
}

void coroutine_fn qmp_set_cp(CpSetOptions *opts, Error **errp)
{
    ask(cp_serve_set, opts, NULL, errp);
}

void coroutine_fn qmp_run_to_cp(CpRunOptions *opts, Error **errp)
{
    ask(cp_serve_run_to, opts, NULL, errp);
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
    CpMemberCommand command = { .step = CP_MEMBER_ARM, .arm = opts };
    g_autoptr(CpArmed) armed = g_new(CpArmed, 1);

    return ask(cp_serve_member, &command, &armed->epoch, errp)
           ? g_steal_pointer(&armed) : NULL;
}

void coroutine_fn qmp_freeze_cp(CpFreezeOptions *opts, Error **errp)
{
    CpMemberCommand command = { .step = CP_MEMBER_FREEZE, .freeze = opts };

    ask(cp_serve_member, &command, NULL, errp);
}

CpMember * coroutine_fn qmp_prepare_cp(Error **errp)
{
    g_autoptr(CpMember) member = g_new0(CpMember, 1);
    CpMemberCommand command = { .step = CP_MEMBER_PREPARE, .prepared = member };

    return ask(cp_serve_member, &command, NULL, errp) ? g_steal_pointer(&member)
                                                      : NULL;
}

CpCommitted * coroutine_fn qmp_commit_cp(CpCommitOptions *opts, Error **errp)
{
    CpMemberCommand command = { .step = CP_MEMBER_COMMIT, .commit = opts };
    g_autoptr(CpCommitted) committed = g_new(CpCommitted, 1);

    return ask(cp_serve_member, &command, &committed->id, errp)
           ? g_steal_pointer(&committed) : NULL;
}

void coroutine_fn qmp_abort_cp(CpAbortOptions *opts, Error **errp)
{
    CpMemberCommand command = { .step = CP_MEMBER_ABORT, .epoch = opts->epoch };

    ask(cp_serve_member, &command, NULL, errp);
}

SocketAddress * coroutine_fn qmp_connect_cp_link(CpConnectOptions *opts,
                                                 Error **errp)
{
    return cp_link_connect(opts, errp);
}

CpLinkSettings *qmp_set_cp_link(CpSetLinkOptions *opts, Error **errp)
{
    return cp_link_set(opts, errp);
}
