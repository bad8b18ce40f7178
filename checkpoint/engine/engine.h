/*
 * The one state machine that takes and loads checkpoints
 *
 * Everyone else only queues requests, which it serves in order in the main
 * loop.  Functions need the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_ENGINE_H
#define CHECKPOINT_ENGINE_H

#include "qapi/qapi-types-checkpoint.h"
#include "qemu/coroutine.h"
#include "qemu/queue.h"

typedef enum CpRequestType {
    CP_REQUEST_START,
    CP_REQUEST_TAKE,
    CP_REQUEST_STOP,
    CP_REQUEST_LOAD,
    CP_REQUEST_SET,
    CP_REQUEST_RUN_TO,
    CP_REQUEST_ARM,
    CP_REQUEST_FREEZE,
    CP_REQUEST_PREPARE,
    CP_REQUEST_COMMIT,
    CP_REQUEST_ABORT,
} CpRequestType;

/* The engine uses a request, and its options, only until it is done. */
typedef struct CpRequest CpRequest;
struct CpRequest {
    CpRequestType type;
    union {
        CpStartOptions *start;
        CpTakeOptions *take;
        CpLoadOptions *load;
        CpSetOptions *set;
        CpRunOptions *run_to;
        CpArmOptions *arm;
        CpFreezeOptions *freeze;
        CpMember *prepared; /* to be filled in */
        CpCommitOptions *commit;
        int64_t epoch;
    };
    bool from_guest;
    void (*complete)(CpRequest *req); /* optional */
    void *opaque;

    /* The answer */
    bool done;
    Error *err;
    int64_t id; /* of the checkpoint taken or found; for arm, the epoch */

    QSIMPLEQ_ENTRY(CpRequest) next;
};

void cp_submit(CpRequest *req);
/* True if it was still waiting; it then gets no answer. */
bool cp_withdraw(CpRequest *req);
bool coroutine_fn cp_co_submit_and_wait(CpRequest *req, Error **errp);
/* Holds up the main loop; for callers that have no other way to wait. */
void no_coroutine_fn cp_submit_and_block(CpRequest *req);

/* Is checkpointing on, and outside a group? */
bool cp_active(void);
CpStatus *cp_status(void);

#endif
