/*
 * What a member does for the checkpoints of its group
 *
 * A capture waits at each step for the coordinator's next command.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/load.h"
#include "qapi/error.h"
#include "system/runstate.h"
#include "internal.h"

#define DEFAULT_TIMEOUT_S 60
#define INSTANT_AHEAD_MAX_US (60 * G_USEC_PER_SEC)
/* The coordinator and the other members keep the host busy a little longer. */
#define HIDE_AFTER_MS 10
/* The last passes begin this long before the agreed instant. */
#define LEAD_US 4000
/* The rest of the group waits for as long as one member writes or waits. */
#define WRITE_US 200000
#define LONGEST_WAIT_US (5 * G_USEC_PER_SEC)

typedef struct Member {
    /* Of the capture in progress */
    int64_t timeout_s;
    int64_t epoch;
    CpMember *prepared; /* the answer to prepare-cp */
    char name[];
} Member;

typedef struct Commit {
    CpCapture *cap;
    const Member *member;
    CpCommitOptions *opts;
    int64_t since;
    Error **errp;
} Commit;

/* NULL unless the VM is a member. */
static Member *member(void)
{
    return cp_session_get("member");
}

int64_t cp_member_epoch(void)
{
    return member() ? member()->epoch : 0;
}

static void wake(void *unused)
{
    cp_loop_wake();
}

/* Wait for the next request, and accept it if it is the command for @step. */
static coroutine_fn CpMemberCommand *expect(enum CpMemberStep step,
                                            const char *name, Error **errp)
{
    QEMUTimer *timer = timer_new_ms(QEMU_CLOCK_REALTIME, wake, NULL);
    CpMemberCommand *command;
    CpRequest *req;

    timer_mod(timer, qemu_clock_get_ms(QEMU_CLOCK_REALTIME) +
                     member()->timeout_s * 1000);
    while (!(req = cp_next_request()) && timer_pending(timer)) {
        cp_co_wait();
    }
    timer_free(timer);
    command = req && req->serve == cp_serve_member ? req->options : NULL;
    if (!command || command->step != step) {
        error_setg(errp, "The group's checkpoint was given up: %s came instead "
                   "of %s", req ? "another command" : "nothing", name);
        return NULL;
    }
    cp_accept_next_request();
    return command;
}

static void share_job(void *writer)
{
    cp_writer_share(writer);
}

static void catch_up_job(void *writer)
{
    cp_writer_catch_up(writer);
}

static void member_begin(CpCapture *cap)
{
    int64_t now = g_get_monotonic_time();

    cap->deadline = MIN(cap->deadline, now + WRITE_US);
    cap->wait_until = cp_next_request() ? 0 : now + LONGEST_WAIT_US;
}

static bool coroutine_fn member_choose_instant(CpCapture *cap, Error **errp)
{
    const CpFreezeOptions *opts;
    CpMemberCommand *command;

    /* The pause has to be at the agreed instant, so no part may put it off. */
    cap->wait_until = 0;
    /* The first pass may be long, so it comes before the instant is agreed. */
    cp_worker_co_run(cap->worker, catch_up_job, cap->writer);
    if (!cp_capture_pass(cap, errp)) {
        return false;
    }
    cp_worker_co_run(cap->worker, share_job, cap->writer);
    if (!cp_writer_check(cap->writer, errp)) {
        return false;
    }
    cp_answer(MAX(cp_links_epoch(), cp_timeline_state().last_run), NULL);
    command = expect(CP_MEMBER_FREEZE, "freeze-cp", errp);
    if (!command) {
        return false;
    }
    opts = command->freeze;
    if (opts->epoch < 1 || opts->epoch >= CP_EPOCH_LIMIT ||
        opts->time_us > g_get_real_time() + INSTANT_AHEAD_MAX_US) {
        error_setg(errp, "The epoch must be from 1 to 2^53, and the instant "
                   "within a minute; do the hosts' clocks agree?");
        return false;
    }
    cp_timeline_takes_part(opts->epoch);
    member()->epoch = opts->epoch;
    cap->instant_us = MAX(opts->time_us, 0);
    cp_answer(CP_NO_ID, NULL);
    /* The last passes have no time for what changed while others were armed. */
    if (g_get_real_time() < cap->instant_us - LEAD_US &&
        !cp_capture_pass(cap, errp)) {
        return false;
    }
    cp_capture_await_instant(cap, LEAD_US);
    return true;
}

static bool coroutine_fn member_frozen(CpCapture *cap, Error **errp)
{
    CpMemberCommand *command;

    /* A guest that was loaded as powered off is off until it is started. */
    cap->machine->powered_off |= cp_timeline_still_off();
    command = expect(CP_MEMBER_PREPARE, "prepare-cp", errp);
    if (!command) {
        return false;
    }
    member()->prepared = command->prepared;
    cp_worker_submit(cap->worker, catch_up_job, cap->writer, 0);
    return true;
}

static void prepare_job(void *opaque)
{
    Commit *c = opaque;
    CpManifest *m = c->cap->manifest;
    CpRef prepared = cp_writer_prepare(c->cap->writer, m, c->errp);

    *c->member->prepared = (CpMember) {
        .name = g_strdup(c->member->name),
        .part = prepared,
        .time_us = m->time_us,
        .guest_ns = m->guest_ns,
        .pause_us = m->pause_us,
        .dirty_pages = m->dirty_pages,
        .dirty_blocks = m->dirty_blocks,
        .stored_bytes = m->stored_bytes,
    };
}

static void commit_job(void *opaque)
{
    Commit *c = opaque;
    CpCapture *cap = c->cap;
    int64_t id = c->opts->id;
    g_autoptr(CpManifest) whole = NULL;
    g_autoptr(CpManifest) own = NULL;

    /* One member commits for the whole group; the others are told the id. */
    if (c->opts->members) {
        id = cp_group_commit(cap->store, cap->writer, c->opts->members,
                             cap->manifest->parent, c->opts->label, c->since,
                             c->errp);
    }
    whole = *c->errp ? NULL : cp_store_get(cap->store, id, c->errp);
    own = whole ? cp_member_view(whole, c->member->name, c->errp) : NULL;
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
    while (own && !g_str_equal(own->value->name, member()->name)) {
        own = own->next;
    }
    if (opts->members && !own) {
        error_setg(errp, "No part is given for member '%s'", member()->name);
        return false;
    }
    return !opts->label || cp_label_check(opts->label, errp);
}

static bool coroutine_fn member_commit(CpCapture *cap, int64_t since,
                                       Error **errp)
{
    ERRP_GUARD();
    Commit c = { .cap = cap, .member = member(), .since = since, .errp = errp };
    CpMemberCommand *command;

    cp_worker_co_run(cap->worker, prepare_job, &c);
    if (*errp) {
        return false;
    }
    member()->prepared->timeline = g_memdup2(cp_timeline(), sizeof(CpTimeline));
    cp_answer(CP_NO_ID, NULL);
    command = expect(CP_MEMBER_COMMIT, "commit-cp", errp);
    if (!command || !check_commit(command->commit, errp)) {
        return false;
    }
    c.opts = command->commit;
    cp_worker_co_run(cap->worker, commit_job, &c);
    if (*errp) {
        return false;
    }
    cp_timeline_committed(member()->epoch);
    return true;
}

static const CpProtocol group_protocol = {
    .refusal = "This VM is in a group; ask its coordinator",
    .begin = member_begin,
    .choose_instant = member_choose_instant,
    .pause_step = cp_clocks_pause_step,
    .frozen = member_frozen,
    .commit = member_commit,
};

void coroutine_fn cp_serve_member(CpRequest *req)
{
    CpMemberCommand *command = req->options;
    Error **errp = &req->err;

    if (!member()) {
        error_setg(errp, "This VM is in no group; use start-cp with member");
    } else if (command->step == CP_MEMBER_ARM) {
        member()->timeout_s = command->arm->timeout ?: DEFAULT_TIMEOUT_S;
        cp_hide_late_wakes();
        cp_take_and_answer();
        cp_show_late_wakes_in(HIDE_AFTER_MS);
    } else if (command->step == CP_MEMBER_ABORT) {
        cp_links_advance(MIN(command->epoch, CP_EPOCH_LIMIT - 1));
    } else {
        const char *last = cp_session()->status->error;

        error_setg(errp, "The member has no checkpoint at that step%s%s",
                   last ? "; its last error: " : "", last ?: "");
    }
}

/* Refuse a load that would separate this VM from its group. */
static bool may_load(const CpManifest *manifest, Error **errp)
{
    Error *why = NULL;

    if (!member() && !cp_timeline_linked(manifest)) {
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
    if (!may_load(NULL, errp)) {
        return false;
    }
    cp_timeline_loaded(NULL, false);
    return true;
}

static bool group_check_start(const CpStartOptions *opts, Error **errp)
{
    if (opts->member &&
        (!opts->store || opts->interval || opts->has_count || opts->has_keep ||
         opts->keep_within || opts->has_keep_minutely ||
         opts->has_keep_hourly || opts->has_keep_daily || opts->recover ||
         opts->hold_output)) {
        error_setg(errp, "A member needs a store, and takes no interval, "
                   "count, keep, recover or hold-output");
        return false;
    }
    return !opts->member || cp_member_name_check(opts->member, errp);
}

static void group_started(CpSession *session, const CpStartOptions *opts)
{
    if (opts->member) {
        cp_session_set("member", g_malloc0(sizeof(Member) +
                                           strlen(opts->member) + 1), g_free);
        strcpy(member()->name, opts->member);
        session->protocol = &group_protocol;
        session->status->interval = 0;
        cp_writer_be_member(session->writer);
    }
}

static const char *own_name(void)
{
    return member() ? member()->name : NULL;
}

/* The engine goes by a checkpoint's id, which is the same for all members. */
static bool is_own(const CpManifest *manifest)
{
    return !manifest->member || !g_strcmp0(manifest->member, own_name());
}

static bool group_plan_load(CpLoad *load, Error **errp)
{
    CpManifest *view = cp_member_view(load->manifest,
                                      load->opts->member ?: own_name(), errp);

    if (!view) {
        return false;
    }
    cp_manifest_unref(load->manifest);
    load->manifest = view;
    load->going_back &= is_own(view);
    if (!is_own(view) || (load->base && !is_own(load->base))) {
        load->base = NULL;
    }
    /* A crashed guest cannot wait for its peers to be stopped. */
    return load->req->urgent || may_load(view, errp);
}

static void group_loaded(const CpLoad *load)
{
    /* A recovery from a crash leaves this as the last load-cp has set it. */
    if (!load->req->urgent) {
        cp_hide_cold_start(load->opts->member ?: own_name());
    }
}

static void group_status(CpStatus *status)
{
    status->member = g_strdup(own_name());
    status->links = cp_links_info();
    status->has_links = status->links;
}

const CpListener cp_group_listener = {
    .check_start = group_check_start,
    .plan_load = group_plan_load,
    .started = group_started,
    .loaded = group_loaded,
    .status = group_status,
};
