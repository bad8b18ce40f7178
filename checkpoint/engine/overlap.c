/*
 * Periodic checkpoints whose syncs overlap the next capture
 *
 * If a small checkpoint is written but not yet durable when the next is due, it
 * is left *in flight*: its parts end as if it were committed, and the next one
 * builds on it.  All else that follows from a checkpoint waits until it is
 * durable, and comes in the order of the checkpoints.
 *
 * If one in flight fails, so do those that build on it, and the parts have
 * forgotten what was dirty in them.  So the session drops its base, and the
 * next checkpoint looks at everything.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/units.h"
#include "system/runstate.h"
#include "internal.h"

#define MAX_IN_FLIGHT 16
/* A larger one waits for the disk's speed, which no overlap would raise. */
#define MAX_BYTES (16 * MiB)

typedef struct Flight {
    CpManifest *manifest;
    CpCommit *commit;
    bool replaced; /* as in CpCapture */
} Flight;

typedef struct Seal {
    CpCapture *cap;
    CpWorker *syncer;
    int64_t since;
    Error **errp;
    CpCommit *commit;
} Seal;

bool cp_may_overlap(const CpCapture *cap)
{
    CpSession *session = cp_session();
    const CpStatus *status = session->status;
    bool last = status->has_count &&
        status->completed + session->in_flight.length + 1 >= status->count;
    bool may = session->periodic && cap->base && !last &&
               !cp_store_in_memory(cap->store);

    FOR_EACH_LISTENER(l, forbids_overlap) {
        may = may && !l->forbids_overlap();
    }
    return may && (session->syncer || cp_room_for(0, 1, NULL));
}

static void sync_job(void *writer)
{
    cp_writer_sync(writer);
}

static void seal_job(void *opaque)
{
    Seal *seal = opaque;
    CpCapture *cap = seal->cap;

    seal->commit = cp_writer_seal(cap->writer, cap->manifest, seal->since,
                                  seal->errp);
    if (seal->commit) {
        cp_worker_submit(seal->syncer, sync_job, cap->writer, 0);
    }
}

static bool next_can_begin(CpSession *session)
{
    return session->due && runstate_is_running() && !cp_next_request() &&
           session->in_flight.length < MAX_IN_FLIGHT;
}

bool coroutine_fn cp_overlap_commit(CpCapture *cap, int64_t since, Error **errp)
{
    CpSession *session = cp_session();
    Seal seal = { .cap = cap, .since = since, .errp = errp };
    g_autoptr(CpCommit) commit = NULL;

    seal.syncer = session->syncer = session->syncer ?: cp_worker_new();
    cp_worker_co_run(cap->worker, seal_job, &seal);
    commit = seal.commit;
    while (commit && cp_commit_pending(commit)) {
        /* Waiting here would hold up the news of those before it. */
        if (cap->manifest->stored_bytes <= MAX_BYTES &&
            (session->in_flight.length || next_can_begin(session))) {
            Flight flight = {
                cp_manifest_ref(cap->manifest), g_steal_pointer(&commit),
                cap->replaced,
            };

            g_queue_push_tail(&session->in_flight,
                              g_memdup2(&flight, sizeof(flight)));
            return true;
        }
        cp_co_wait();
    }
    return commit && cp_commit_check(commit, errp);
}

static Flight *newest(void)
{
    return g_queue_peek_tail(&cp_session()->in_flight);
}

bool cp_in_flight(const CpManifest *manifest)
{
    return newest() && newest()->manifest == manifest;
}

CpManifest *cp_overlap_base(void)
{
    return newest() && !newest()->replaced ? newest()->manifest : NULL;
}

bool cp_overtaken(void)
{
    return newest() || cp_session()->capture;
}

void cp_overlap_note_replaced(void)
{
    for (GList *l = cp_session()->in_flight.head; l; l = l->next) {
        ((Flight *)l->data)->replaced = true;
    }
}

static void coroutine_fn note_failed(CpSession *session, const Error *err)
{
    /* After this, none of the later ones is pending. */
    cp_co_abort_writer();
    g_clear_pointer(&session->base, cp_manifest_unref);
    session->unsaved = true;
    if (session->keep) {
        cp_keep_make_room(session->keep);
    }
    cp_report_failed(err);
}

static void coroutine_fn end_oldest(CpSession *session)
{
    g_autofree Flight *flight = g_queue_peek_head(&session->in_flight);
    Error *err = NULL;

    /* This may yield, and a loadvm meanwhile has to find it in the queue. */
    if (cp_commit_check(flight->commit, &err)) {
        cp_note_durable(flight->manifest, true, &flight->replaced);
    }
    g_queue_pop_head(&session->in_flight);
    if (err) {
        note_failed(session, err);
    } else {
        cp_announce(flight->manifest, flight->replaced);
    }
    error_free(err);
    cp_commit_unref(flight->commit);
    cp_manifest_unref(flight->manifest);
}

bool coroutine_fn cp_overlap_wait(bool or_next)
{
    CpSession *session = cp_session();
    const Flight *oldest;

    while ((oldest = g_queue_peek_head(&session->in_flight))) {
        if (!cp_commit_pending(oldest->commit)) {
            end_oldest(session);
        } else if (or_next && next_can_begin(session)) {
            return true;
        } else {
            cp_co_wait();
        }
    }
    return false;
}
