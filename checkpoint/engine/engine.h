/*
 * The engine: one coroutine in the main loop that takes and loads checkpoints
 *
 * Everyone else queues requests, which it serves one at a time.  It knows the
 * parts of a VM and the optional features only through the interfaces here and
 * in capture.h and load.h; ../registry.c lists who implements them.
 *
 * Everything needs the BQL.  For cp_session_get() and cp_session_set(), any
 * other lock will do that the main loop has whenever it runs.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_ENGINE_ENGINE_H
#define CP_ENGINE_ENGINE_H

#include "cp/checkpoint/store/store.h"
#include "qapi/qapi-types-checkpoint.h"
#include "qemu/queue.h"
#include "worker.h"

typedef struct CpCapture CpCapture;
typedef struct CpLoad CpLoad;
typedef struct CpProtocol CpProtocol;
typedef struct CpRequest CpRequest;

/* Requests */

/* In the engine's coroutine.  Without cp_answer(), @req->err is the answer. */
typedef void coroutine_fn CpServeFunc(CpRequest *req);

/* The engine uses a request, and its options, only until it has answered. */
struct CpRequest {
    CpServeFunc *serve;
    void *options;
    /* The guest is the cause: no monitor waits, or hears STOP and RESUME. */
    bool from_guest;
    /* It goes first, and cancels a capture that has not yet had its pause. */
    bool urgent;
    void (*complete)(CpRequest *req); /* optional */
    void *opaque;

    /* The answer */
    bool done;
    Error *err;
    int64_t id; /* of the checkpoint taken or found, or else CP_NO_ID */

    QSIMPLEQ_ENTRY(CpRequest) next;
};

/* The engine's own commands.  Their options are those of QMP. */
CpServeFunc cp_serve_start, cp_serve_take, cp_serve_set, cp_serve_stop,
            cp_serve_load;

void cp_submit(CpRequest *req);
/* True if it was still in the queue; it then gets no answer. */
bool cp_withdraw(CpRequest *req);
bool coroutine_fn cp_co_submit_and_wait(CpRequest *req, Error **errp);
/* Holds up the main loop; for callers that have no other way to wait. */
void no_coroutine_fn cp_submit_and_block(CpRequest *req);

/* Answer the request being served, unless that has been done.  Takes @err. */
void cp_answer(int64_t id, Error *err);
/* The first request in the queue, or NULL. */
CpRequest *cp_next_request(void);
/* Take that one from the queue, so that the next cp_answer() is for it. */
void cp_accept_next_request(void);

/* The session: what exists from start-cp to stop-cp */

typedef struct CpSession {
    CpStore *store;
    CpWriter *writer;
    CpWorker *worker;
    const CpProtocol *protocol;
    /* The settings and the figures.  query-cp shows them after the end too. */
    CpStatus *status;
    /* What the dirty logs are relative to; if NULL, everything is dirty. */
    CpManifest *base;
    /* The VM has run straight on from @base, which this session captured. */
    bool continuous;
    /* The guest has run since it was saved or loaded, so stop-cp saves it. */
    bool unsaved;

    /* Private */
    CpPin *announced;
    int threads; /* that the writer has, the worker included */
    struct CpKeep *keep; /* NULL if all checkpoints stay */
    GData *states;
    bool tracking; /* a capture has turned the dirty logs on */
    bool plain_by_default; /* unencrypted, without the user's asking for it */
    CpCapture *capture; /* the one in progress, or NULL */
    bool periodic; /* the interval is its occasion */
    GQueue in_flight; /* see overlap.c; the oldest first */
    CpWorker *syncer; /* for those; NULL until needed */
    /* If the last load was a rollback: which checkpoint, and its description */
    int64_t rolled_back_id;
    uint32_t rolled_back_uid;
    struct CpMachine *rolled_back_to;
    QEMUTimer *timer;
    int64_t due_ns; /* when the interval is over */
    bool due;
    int64_t last_time_us; /* the instant of the latest checkpoint */
    GHashTable *lost; /* see cp_was_lost(); "" stands for no label */
} CpSession;

/* NULL while checkpointing is off. */
CpSession *cp_session(void);
/* Is there a session, and does it take checkpoints for anyone who asks? */
bool cp_active(void);

/*
 * Have the session own a part's or a feature's @state, which this returns.  It
 * is destroyed when @key is set again, perhaps to NULL, or at the end of the
 * session; cp_session() is NULL by then.
 */
void *cp_session_set(const char *key, void *state, GDestroyNotify destroy);
/* NULL if there is no session, or if @key is not set in it. */
void *cp_session_get(const char *key);

/* What outlives a session */
typedef struct CpHistory {
    CpStore *store; /* the current one: last written or loaded from; or NULL */
    CpStore *parent_store;
    int64_t parent; /* the id in @parent_store that the VM descends from */
    GHashTable *parent_maps; /* not its manifest, which would pin it */
    CpStatus status; /* of the latest session */
    CpLoadInfo *load; /* of the latest load that succeeded, or NULL */
} CpHistory;

extern CpHistory cp_history;

/* The VM's parent if that is in the current store, or else CP_NO_ID. */
int64_t cp_parent_id(void);
CpStatus *cp_status(void);
/*
 * For a listener's taken: has a later capture emptied the dirty logs?  They
 * then do not show all that has changed since this checkpoint.
 */
bool cp_overtaken(void);

/* How parts and features hear of events, or object.  All are optional. */
typedef struct CpListener {
    /* Blockers */

    bool (*check_start)(const CpStartOptions *opts, Error **errp);
    /* May the VM be saved or loaded now? */
    bool (*check_vm)(Error **errp);
    /* Should the periodic checkpoint that is due now be left out? */
    bool (*skips_periodic)(void);
    /* Must each checkpoint be durable before the next begins? */
    bool (*forbids_overlap)(void);
    /* For a capture without a base: its origin in @store, pinned; or NULL. */
    CpManifest *(*find_origin)(CpStore *store);
    /* Refuse a load, or adjust the fields that CpLoad lists for this. */
    bool (*plan_load)(CpLoad *load, Error **errp);

    /* Notifiers */

    /* Once, before the machine is built. */
    void (*init)(void);
    /* Before the first checkpoint.  This may replace the protocol. */
    void (*started)(CpSession *session, const CpStartOptions *opts);
    /* The checkpoint is durable, and the VM descends from it. */
    void coroutine_fn (*taken)(CpManifest *manifest);
    void (*loaded)(const CpLoad *load);
    /* The guest is about to run, other than after a checkpoint's pause. */
    void (*running)(void);
    /* loadvm or a migration gives the VM a state that is in no checkpoint. */
    void (*replaced)(void);
    /* Add to the answer of query-cp. */
    void (*status)(CpStatus *status);
    /* After the closing checkpoint.  False if work of the guest's is lost. */
    bool (*exiting)(void);
} CpListener;

extern const CpListener *const cp_listeners[]; /* ends with NULL */

#endif
