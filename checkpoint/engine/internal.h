/*
 * What the files of the engine share.  All of it needs the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_ENGINE_INTERNAL_H
#define CP_ENGINE_INTERNAL_H

#include "cp/checkpoint/store/retention.h"
#include "capture.h"
#include "load.h"

/* Visit, as @l, the listeners that have the callback @name. */
#define FOR_EACH_LISTENER(l, name) \
    for (const CpListener *const *at = cp_listeners, *l; (l = *at); at++) \
        if (l->name)

#define NOTIFY_LISTENERS(name, ...) \
    FOR_EACH_LISTENER(l_, name) { \
        l_->name(__VA_ARGS__); \
    }

/* Ask the listeners in turn; false as soon as one refuses. */
#define LISTENERS_AGREE(name, ...) ({ \
    bool agree_ = true; \
    FOR_EACH_LISTENER(l_, name) { \
        agree_ = agree_ && l_->name(__VA_ARGS__); \
    } \
    agree_; \
})

/*
 * Visit, as @i, the parts that have @step and a state in @states; CALL() takes
 * that step.  The file that uses these defines PARTS as its table of parts.
 */
#define FOR_EACH_PART(states, i, step) \
    for (int i = 0; i < (states)->len; i++) \
        if (PARTS[i]->step)
#define CALL(states, i, step, ...) \
    (PARTS[i]->step((states)->pdata[i], ## __VA_ARGS__))

/* Take @step in each of those parts; false as soon as one fails. */
#define CALL_ALL(states, step, errp) ({ \
    bool ok_ = true; \
    FOR_EACH_PART(states, i_, step) { \
        ok_ = ok_ && CALL(states, i_, step, errp); \
    } \
    ok_; \
})

/* requests.c */

/* The request that still waits for its answer, or NULL. */
extern CpRequest *cp_serving;
bool cp_urgent_request_waits(void);
/* Put the request being served back, behind the urgent one. */
void cp_serve_again_later(void);
/* Queue a stop-cp for a guest that has powered off. */
void cp_submit_closing_stop(void);

/* session.c */

/*
 * The VM's state is now that of @manifest, or unknown if that is NULL.  Without
 * a session, its @store becomes the current one.
 */
void cp_descend_from(CpStore *store, CpManifest *manifest);
void cp_restart_interval(void);
/* Count from when the last was due, but from no more than one interval ago. */
void cp_next_interval(void);
void coroutine_fn cp_session_end(void);
/* Is there a session that cp_active() is true for? */
bool cp_check_active(Error **errp);
/* Let the writer use the cores that the guest leaves over. */
void cp_share_cores(bool running);
/* The guest has begun to run, or loadvm replaces its state. */
void cp_note_running(void);
void cp_note_replaced(void);

/* take.c */

/* The first checkpoint of a session, and a periodic one. */
void coroutine_fn cp_take_first(void);
void coroutine_fn cp_take_periodic(void);
/*
 * Has the latest checkpoint with @label, or of all if that is NULL, failed
 * after take-cp had returned its id?
 */
bool cp_was_lost(const char *label);
void cp_note_lost(const char *label, bool lost);
/* The results of a checkpoint in flight.  loadvm may set *@replaced. */
void coroutine_fn cp_note_durable(CpManifest *manifest, bool counts,
                                  const bool *replaced);
void coroutine_fn cp_announce(CpManifest *manifest, bool replaced);
void cp_report_failed(const Error *err);

/* overlap.c: periodic checkpoints that are written, but not yet durable */

/* May @cap be committed with the next function? */
bool cp_may_overlap(const CpCapture *cap);
/* As a protocol's commit, but it may succeed by leaving @cap in flight. */
bool coroutine_fn cp_overlap_commit(CpCapture *cap, int64_t since,
                                    Error **errp);
bool cp_in_flight(const CpManifest *manifest);
/* The newest in flight, if the VM descends from it; or NULL. */
CpManifest *cp_overlap_base(void);
/*
 * Deal with them as they end, until none is left.  With @or_next, return true
 * before that as soon as the next periodic checkpoint can begin.
 */
bool coroutine_fn cp_overlap_wait(bool or_next);
void cp_overlap_note_replaced(void);

/* capture.c */

typedef enum CpCaptureResult {
    CP_CAPTURE_DONE,
    CP_CAPTURE_FAILED,
    CP_CAPTURE_ABANDONED, /* cancelled, or the VM has changed or migrates */
} CpCaptureResult;

/* A VM that checkpoints by itself */
extern const CpProtocol cp_solo_protocol;

/* Can this VM be checkpointed now? */
bool coroutine_fn cp_capture_co_check(Error **errp);
CpCaptureResult coroutine_fn cp_capture(CpCapture *cap, Error **errp);
/* Have the worker take back all that is written but not committed. */
void coroutine_fn cp_co_abort_writer(void);
/* Something waits for @cap: trade space for time from now on. */
void cp_capture_hurry(CpCapture *cap);

/* budget.c: sharing out max-pause */

/* Set @cap's times for a freeze; learn from the pause that it has had. */
void cp_budget_plan(CpCapture *cap);
void cp_budget_note_pause(const CpCapture *cap);

/* load.c */

/* Sets *@rebooted if the guest had powered off, and now starts anew. */
bool cp_load(CpLoad *load, bool *rebooted, Error **errp);

/* ago.c */

/*
 * The newest checkpoint of @store that the VM descends from, and that is at
 * least @age_us old.  The guest runs on meanwhile.
 */
CpManifest *coroutine_fn cp_co_find_ago(CpStore *store, int64_t age_us,
                                        Error **errp);

/* vm.c and guest-requests.c: follow the VM's events from now on */

void cp_vm_follow(void);
void cp_guest_requests_init(void);

/* keep.c: dropping the checkpoints that neither a rule nor a label keeps */

typedef struct CpKeep CpKeep;

CpKeep *cp_keep_new(CpStore *store, const CpRules *rules);
/*
 * @manifest is durable: have @worker drop what it replaces.  Unless it @counts
 * for the rules, it must have a label.
 */
void coroutine_fn cp_keep_add(CpKeep *keep, const CpManifest *manifest,
                              bool counts, CpWorker *worker);
/* Those before @newest have lost their pins: collect them, if it is time. */
void cp_keep_collect(CpKeep *keep, const CpManifest *newest);
/* Is a large collection under way, which a new capture would hold up? */
bool cp_keep_is_behind(CpKeep *keep);
/* A checkpoint has failed, perhaps for want of space. */
void cp_keep_make_room(CpKeep *keep);
/* Give back the space of all that were dropped, and free @keep. */
void coroutine_fn cp_keep_end(CpKeep *keep);

/*
 * secret.c: the passphrase that protects the guest's data at rest.  A VM's data
 * is secret once it has had an encrypted drive or store.
 */

/*
 * Each gives a new reference in *@secret, or NULL for none.  @id names a secret
 * object, or is NULL for the default.
 */
bool cp_secret_for_load(const char *id, GBytes **secret, Error **errp);
bool cp_secret_for_start(const CpStartOptions *opts, GBytes **secret,
                         Error **errp);
/* Fill in what @load's overlays need, if @used has opened its store. */
void cp_secret_plan_load(CpLoad *load, GBytes *used);
void cp_secret_note_start(CpSession *session, const CpStartOptions *opts);
/* The VM's state comes from @store, to which it has not been writing. */
void cp_secret_note_load(CpStore *store);
/* Refuse a checkpoint that would put secret data into a plain store. */
bool cp_secret_check(Error **errp);

#endif
