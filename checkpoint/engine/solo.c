/*
 * The protocol of a VM that checkpoints by itself: the instant is as soon as
 * can be, and the commit is its own
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

typedef struct Job {
    CpCapture *cap;
    int64_t since;
    Error **errp;
    bool ok;
} Job;

static void new_id_job(void *opaque)
{
    Job *job = opaque;

    job->cap->manifest->id = cp_writer_new_id(job->cap->writer);
    job->ok = cp_writer_check(job->cap->writer, job->errp);
}

static bool coroutine_fn solo_frozen(CpCapture *cap, Error **errp)
{
    Job job = { .cap = cap, .errp = errp };

    cp_worker_co_run(cap->worker, new_id_job, &job);
    if (job.ok && cap->captured) {
        cap->captured(cap);
    }
    return job.ok;
}

static void commit_job(void *opaque)
{
    Job *job = opaque;

    job->ok = cp_writer_commit(job->cap->writer, job->cap->manifest, job->since,
                               job->errp);
}

static bool coroutine_fn solo_commit(CpCapture *cap, int64_t since,
                                     Error **errp)
{
    Job job = { .cap = cap, .since = since, .errp = errp };

    if (cp_may_overlap(cap)) {
        return cp_overlap_commit(cap, since, errp);
    }
    cp_worker_co_run(cap->worker, commit_job, &job);
    return job.ok;
}

const CpProtocol cp_solo_protocol = {
    .frozen = solo_frozen,
    .commit = solo_commit,
};
