/*
 * A member's part in the checkpoints of its group
 *
 * A capture waits at each step for the coordinator's next command.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/worker.h"
#include "cp/checkpoint/format/format.h"
#include "qapi/error.h"
#include "system/runstate.h"
#include "internal.h"

#define DEFAULT_TIMEOUT_S 60
#define FURTHEST_US (60 * G_USEC_PER_SEC)
/* The coordinator and the other members are at work a little longer. */
#define AFTERMATH_MS 10

typedef struct Commit {
    CpCapture *cap;
    CpCommitOptions *opts;
    int64_t since;
    Error **errp;
    const char *name;
    CpMember *prepared;
} Commit;

static int64_t timeout_s;

static void wake(void *unused)
{
    cp_loop_wake();
}

/* Make the next request the one being served, if it is of @type. */
static CpRequest * coroutine_fn expect(CpRequestType type, const char *name,
                                       Error **errp)
{
    QEMUTimer *timer = timer_new_ms(QEMU_CLOCK_REALTIME, wake, NULL);
    CpRequest *req;

    timer_mod(timer, qemu_clock_get_ms(QEMU_CLOCK_REALTIME) + timeout_s * 1000);
    while (!(req = QSIMPLEQ_FIRST(&cp_engine.requests)) &&
           timer_pending(timer)) {
        cp_co_wait();
    }
    timer_free(timer);
    if (!req || req->type != type) {
        error_setg(errp, "The group's checkpoint was given up: %s came instead "
                   "of %s", req ? "another command" : "nothing", name);
        return NULL;
    }
    QSIMPLEQ_REMOVE_HEAD(&cp_engine.requests, next);
    cp_engine.serving = req;
    return req;
}

static void share_job(void *writer)
{
    cp_writer_share(writer);
}

static void catch_up_job(void *writer)
{
    cp_writer_catch_up(writer);
}

static bool coroutine_fn member_armed(CpCapture *cap, Error **errp)
{
    const CpFreezeOptions *opts;
    CpRequest *req;

    cp_worker_co_run(cap->worker, share_job, cap->writer);
    if (!cp_writer_check(cap->writer, errp)) {
        return false;
    }
    cp_answer(MAX(cp_links_epoch(), cp_timeline_spent()), NULL);
    req = expect(CP_REQUEST_FREEZE, "freeze-cp", errp);
    if (!req) {
        return false;
    }
    opts = req->freeze;
    if (opts->epoch < 1 || opts->epoch >= CP_EPOCH_LIMIT ||
        opts->time_us > g_get_real_time() + FURTHEST_US) {
        error_setg(errp, "The epoch must be from 1 to 2^53, and the instant "
                   "within a minute; do the hosts' clocks agree?");
        return false;
    }
    cp_timeline_takes_part(opts->epoch);
    cap->epoch = opts->epoch;
    cap->instant_us = MAX(opts->time_us, 0);
    cp_answer(CP_NO_ID, NULL);
    return true;
}

static bool coroutine_fn member_frozen(CpCapture *cap, Error **errp)
{
    /* A load leaves it ready to boot, but it is off until it is started. */
    cap->machine->powered_off |= cp_timeline_still_off();
    if (!expect(CP_REQUEST_PREPARE, "prepare-cp", errp)) {
        return false;
    }
    cp_worker_submit(cap->worker, catch_up_job, cap->writer, 0);
    return true;
}

static void prepare_job(void *opaque)
{
    Commit *c = opaque;
    CpManifest *m = c->cap->manifest;
    CpRef part = cp_writer_prepare(c->cap->writer, m, c->errp);

    *c->prepared = (CpMember) {
        g_strdup(c->name), part, m->time_us, m->guest_ns, m->pause_us,
        m->dirty_pages, m->dirty_blocks, m->stored_bytes,
    };
}

static void commit_job(void *opaque)
{
    Commit *c = opaque;
    CpCapture *cap = c->cap;
    int64_t id = !c->opts->members ? c->opts->id :
                 cp_group_commit(cap->store, cap->writer, c->opts->members,
                                 cap->manifest->parent, c->opts->label,
                                 c->since, c->errp);
    g_autoptr(CpManifest) whole = *c->errp
        ? NULL : cp_store_get(cap->store, id, c->errp);
    g_autoptr(CpManifest) own = whole
        ? cp_member_view(whole, c->name, c->errp) : NULL;

    if (own) {
        cp_writer_join(cap->writer, cap->manifest, own, c->errp);
    }
}

static bool check_commit(const CpCommitOptions *opts, Error **errp)
{
    CpMemberList *own = opts->members;

    if (!opts->members == !opts->has_id || (opts->has_id && opts->label)) {
        error_setg(errp, "Give either members, perhaps with a label, or id");
        return false;
    }
    while (own && !g_str_equal(own->value->name, cp_engine.member)) {
        own = own->next;
    }
    if (opts->members && !own) {
        error_setg(errp, "No part is given for member '%s'", cp_engine.member);
        return false;
    }
    return !opts->label || cp_label_check(opts->label, errp);
}

static bool coroutine_fn member_commit(CpCapture *cap, int64_t since,
                                       Error **errp)
{
    ERRP_GUARD();
    Commit c = { cap, .name = cp_engine.member, .since = since, .errp = errp,
                 .prepared = cp_engine.serving->prepared };
    CpRequest *req;

    cp_worker_co_run(cap->worker, prepare_job, &c);
    if (*errp) {
        return false;
    }
    c.prepared->timeline = g_memdup2(cp_timeline(), sizeof(CpTimeline));
    cp_answer(CP_NO_ID, NULL);
    req = expect(CP_REQUEST_COMMIT, "commit-cp", errp);
    if (!req || !check_commit(req->commit, errp)) {
        return false;
    }
    c.opts = req->commit;
    cp_worker_co_run(cap->worker, commit_job, &c);
    if (*errp) {
        return false;
    }
    cp_timeline_committed(cap->epoch);
    return true;
}

const CpGroupOps cp_member_ops = {
    .armed = member_armed,
    .frozen = member_frozen,
    .commit = member_commit,
};

void coroutine_fn cp_serve_member(CpRequest *req)
{
    Error *err = NULL;

    if (!cp_engine.member) {
        error_setg(&err, "This VM is in no group; use start-cp with member");
    } else if (req->type == CP_REQUEST_ARM) {
        timeout_s = req->arm->timeout ?: DEFAULT_TIMEOUT_S;
        cp_hide_late_wakes();
        cp_take(NULL);
        cp_show_late_wakes_in(AFTERMATH_MS);
        return;
    } else if (req->type == CP_REQUEST_ABORT) {
        cp_links_advance(MIN(req->epoch, CP_EPOCH_LIMIT - 1));
    } else {
        error_setg(&err, "The member has no checkpoint at that step%s%s",
                   cp_engine.status.error ? "; its last error: " : "",
                   cp_engine.status.error ?: "");
    }
    cp_answer(CP_NO_ID, err);
}

bool cp_member_may_load(const CpManifest *manifest, Error **errp)
{
    Error *why = NULL;

    if (!cp_engine.member && !cp_timeline_linked(manifest)) {
        return true;
    }
    if (!manifest || !manifest->member) {
        error_setg(&why, "that is no checkpoint of a group");
    } else if (runstate_is_live(runstate_get())) {
        error_setg(&why, "it is running");
    } else if (cp_timeline_peers_paused(&why)) {
        return true;
    }
    error_setg(errp, "This VM cannot go back without its group, and %s; stop "
               "all members, then use load-cp in each", error_get_pretty(why));
    error_free(why);
    return false;
}

bool cp_member_may_loadvm(Error **errp)
{
    if (!cp_member_may_load(NULL, errp)) {
        return false;
    }
    cp_timeline_loaded(NULL, false);
    return true;
}
