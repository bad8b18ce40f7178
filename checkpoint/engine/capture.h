/*
 * Taking one checkpoint
 *
 *   prepare -> (measure -> copy_ahead)* -> measure, freeze, thaw
 *           -> finish or abandon -> end
 *
 * The guest is stopped only for freeze.  The coroutine_fn steps run in the
 * engine's coroutine, the others at the top of the main loop with the worker
 * idle.  Only prepare may use the writer directly; later steps send jobs.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_CAPTURE_H
#define CHECKPOINT_CAPTURE_H

#include "cp/checkpoint/store/store.h"
#include "qapi/qapi-types-checkpoint-machine.h"
#include "worker.h"

typedef struct CpCapture CpCapture;

/* Where the capture of a group's member waits for the others */
typedef struct CpGroupOps {
    /* After the first pass.  Sets the epoch and the instant. */
    bool coroutine_fn (*armed)(CpCapture *cap, Error **errp);
    bool coroutine_fn (*frozen)(CpCapture *cap, Error **errp);
    /* In the place of cp_writer_commit(). */
    bool coroutine_fn (*commit)(CpCapture *cap, int64_t since, Error **errp);
} CpGroupOps;

struct CpCapture {
    CpStore *store;
    CpWriter *writer;
    CpWorker *worker;
    /* What the dirty logs are relative to; if NULL, everything is dirty. */
    const CpManifest *base;
    /* The VM has run straight on from @base, which this process captured. */
    bool continuous;
    int64_t max_pause_us;
    int64_t interval_us; /* 0 if only on request */
    /* The g_get_monotonic_time() by which it should be written. */
    int64_t deadline;
    /* No monitor waits for it, so it may wait for a better moment. */
    bool patient;
    /* Called once the checkpoint has its instant and its id. */
    void (*captured)(int64_t id);
    const CpGroupOps *group; /* or NULL */
    int64_t epoch; /* 0 outside a group */
    int64_t instant_us; /* the earliest g_get_real_time() for the pause */
    /* Set this if the VM's state is replaced meanwhile. */
    bool outdated;
    /* Or this, if no instant from now on is worth saving. */
    bool cancelled;

    /* The result.  The caller gives the parent and the label. */
    CpManifest *manifest;
    /* For participants to describe their parts in. */
    CpMachine *machine;
    /* The device state, from its freeze on. */
    GBytes *devices;

    /* Private */
    int64_t grace; /* the deadline is no earlier than this */
    bool racing; /* the guest is adding work as the writer does it */
};

/* A measure that rules out freezing before the next copy_ahead. */
#define CP_MUST_COPY_AHEAD (1LL << 48)

/* A part of the VM.  Every step is optional. */
typedef struct CpCaptureOps {
    /* Is this part within the limits? */
    bool (*check)(Error **errp);
    /* Would a pause now do harm that a later one would not? */
    bool (*too_soon)(void);
    /* Returns what the other steps get, or NULL; without it, they get @cap. */
    void *(*prepare)(CpCapture *cap, Error **errp);
    /* Was something plugged, resized or replaced since prepare? */
    bool (*outdated)(void *opaque);
    /* Microseconds that freeze would take now. */
    int64_t (*measure)(void *opaque);
    bool coroutine_fn (*copy_ahead)(void *opaque, Error **errp);
    /* Secure the rest.  The vCPUs are stopped and the disks drained. */
    bool (*freeze)(void *opaque, Error **errp);
    /* The pause is over, however it went; no command has run since. */
    void (*thaw)(void *opaque);
    /* Hand over to the writer what it does not have yet. */
    bool coroutine_fn (*finish)(void *opaque, Error **errp);
    /* The capture has failed: send the worker no more jobs. */
    void coroutine_fn (*abandon)(void *opaque);
    /* Unless @committed, what was copied must count as dirty again. */
    void (*end)(void *opaque, bool committed);
    /* Checkpointing is over: stop tracking, free the buffers. */
    void (*stop)(void);
} CpCaptureOps;

extern const CpCaptureOps cp_capture_boot;
extern const CpCaptureOps cp_capture_boot_files;
extern const CpCaptureOps cp_capture_boot_images;
extern const CpCaptureOps cp_capture_counter;
extern const CpCaptureOps cp_capture_devices;
extern const CpCaptureOps cp_capture_disks;
extern const CpCaptureOps cp_capture_hardware;
extern const CpCaptureOps cp_capture_hold;
extern const CpCaptureOps cp_capture_links;
extern const CpCaptureOps cp_capture_ram;
extern const CpCaptureOps cp_capture_replay;
extern const CpCaptureOps cp_capture_throttling;
extern const CpCaptureOps cp_capture_view;

typedef enum CpCaptureResult {
    CP_CAPTURE_DONE,
    CP_CAPTURE_FAILED,
    CP_CAPTURE_OUTDATED, /* it was cancelled, or the VM changed or migrates */
} CpCaptureResult;

/* Can this VM be checkpointed now? */
bool cp_capture_check(Error **errp);
CpCaptureResult coroutine_fn cp_capture(CpCapture *cap, Error **errp);
/* Something waits for @cap: trade space for time from now on. */
void cp_capture_hurry(CpCapture *cap);
void cp_capture_stop(void);

/* The base's map @name, if it has one of @size bytes. */
const CpMapRoot *cp_capture_base(CpCapture *cap, const char *name,
                                 uint64_t size);
/* Have the worker store @data, of which this takes a reference. */
void cp_capture_put_blob(CpCapture *cap, const char *name, GBytes *data);

#endif
