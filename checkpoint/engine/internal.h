/*
 * What the files of the engine share.  All of it needs the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_ENGINE_STATE_H
#define CHECKPOINT_ENGINE_STATE_H

#include "qemu/timer.h"
#include "capture.h"
#include "engine.h"
#include "internal.h"

/* It moves to the newest checkpoint of a crashed guest. */
#define CP_CRASH_LABEL "crash"

typedef struct CpEngine {
    /* From the first request on */
    QEMUTimer *timer;
    QSIMPLEQ_HEAD(, CpRequest) requests;
    CpRequest *serving; /* until it has its answer */
    CpRequest power_off;
    bool exiting;
    bool work_lost; /* QEMU must not exit with 0 */
    CpStatus status; /* but for what cp_status() adds */
    CpLoadInfo *load; /* the latest that succeeded, or NULL */

    /* The store last written or loaded from, and where the VM came from */
    CpStore *store;
    CpStore *parent_store;
    int64_t parent;

    /* While checkpointing is on */
    CpWriter *writer;
    CpPin *announced;
    CpWorker *worker;
    char *member; /* its name in a group, or NULL */
    CpKeep *keep; /* or NULL for all */
    CpManifest *base; /* see CpCapture */
    bool continuous; /* likewise */
    CpCapture *capture; /* the one in progress */
    bool due; /* the interval is over */
    int64_t due_ns;
    int64_t last_time_us; /* the instant of the latest */
    bool unsaved; /* the guest has run since it was saved or loaded */
    GHashTable *lost; /* see cp_was_lost(); "" stands for no label */
    int64_t crashed_at; /* 0 unless a recovery is due */
    CpCrash crash;
} CpEngine;

/* engine.c */

extern CpEngine cp_engine;

/* Answer the request being served, if it still waits.  Takes @err. */
void cp_answer(int64_t id, Error *err);
void cp_set_store(CpStore **where, CpStore *store);
/* In the current store, or CP_NO_ID. */
int64_t cp_parent_id(void);
/* The VM's state is that of @manifest, which this takes, or else unknown. */
void cp_descend_from(CpStore *store, CpManifest *manifest);

/* session.c */

void cp_interval_over(void *unused);
void cp_restart_interval(void);
void coroutine_fn cp_take_periodic(void);
/* Take a checkpoint, and see to the answer of the request being served. */
void coroutine_fn cp_take(const char *label);
/* Keep a crashed guest's state, if there is a folder.  Its id, or CP_NO_ID. */
int64_t coroutine_fn cp_take_crashed(void);
/*
 * Has the latest checkpoint with @label, or of all if that is NULL, failed
 * after take-cp had returned?
 */
bool cp_was_lost(const char *label);
void cp_note_lost(const char *label, bool lost);
void coroutine_fn cp_serve_start(const CpStartOptions *opts);
void coroutine_fn cp_serve_take(const CpTakeOptions *opts);
void cp_serve_set(const CpSetOptions *opts);
void coroutine_fn cp_serve_stop(void);

/* restore.c */

void coroutine_fn cp_serve_load(const CpRequest *req);
void coroutine_fn cp_recover(void);
/* For the top of the main loop */
void cp_serve_run_to(void *options);

/* member.c */

extern const CpGroupOps cp_member_ops;
void coroutine_fn cp_serve_member(CpRequest *req);

#endif
