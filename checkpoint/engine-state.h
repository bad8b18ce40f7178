/*
 * What the files of the engine share.  All of it needs the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_ENGINE_STATE_H
#define CHECKPOINT_ENGINE_STATE_H

#include "checkpoint/capture.h"
#include "checkpoint/engine.h"
#include "checkpoint/keep.h"
#include "qemu/timer.h"

typedef struct CpEngine {
    /* From the first request on */
    QEMUTimer *timer;
    QSIMPLEQ_HEAD(, CpRequest) requests;
    CpRequest *serving; /* until it has its answer */
    CpRequest power_off;
    bool exiting;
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
void coroutine_fn cp_serve_start(const CpStartOptions *opts);
void coroutine_fn cp_serve_take(const CpTakeOptions *opts);
void cp_serve_set(const CpSetOptions *opts);
void coroutine_fn cp_serve_stop(void);

/* restore.c: for the top of the main loop */

void cp_serve_load(void *request);
void cp_serve_run_to(void *options);
void cp_recover(void *unused);

/* member.c */

extern const CpGroupOps cp_member_ops;
void coroutine_fn cp_serve_member(CpRequest *req);

#endif
