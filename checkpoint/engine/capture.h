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

#ifndef CP_ENGINE_CAPTURE_H
#define CP_ENGINE_CAPTURE_H

#include "cp/checkpoint/format/format.h"
#include "engine.h"
#include "vm.h"

struct CpCapture {
    /* For parts to read.  They are copies, so a loadvm does not change them. */
    CpStore *store;
    CpWriter *writer;
    CpWorker *worker;
    CpManifest *base;
    /*
     * What RAM's dirty log and the boot files are relative to: @base, or else
     * the checkpoint that the VM was loaded from, if that is known; or NULL.
     */
    CpManifest *origin;
    bool continuous;
    int64_t max_pause_us;
    /* What that leaves for the work which the parts measure */
    int64_t freeze_us;
    /* More than that, unless the user has asked for max-pause */
    int64_t longest_freeze_us;
    int64_t interval_us; /* 0 if checkpoints are taken only on request */
    /* It is saved only to be looked at, and does not count for keep. */
    bool for_inspection;

    /* For parts to fill in */
    CpManifest *manifest;
    CpMachine *machine;
    int64_t copied_us; /* add the time that the measured work really took */
    GHashTable *blobs; /* a map's name -> GBytes; see cp_capture_put_blob() */

    /* For the protocol to adjust; the first two are g_get_monotonic_time() */
    int64_t deadline; /* by which it should be written */
    int64_t wait_until; /* how long it may wait for parts that are too_soon */
    int64_t instant_us; /* the earliest g_get_real_time() for the pause */

    /* Private */
    const CpProtocol *protocol;
    void (*captured)(CpCapture *cap); /* optional: it has its instant and id */
    bool replaced; /* loadvm has replaced the VM's state meanwhile */
    bool cancelled; /* by an urgent request */
    int64_t grace; /* even in a hurry, it may compress well until then */
    bool racing; /* a later pass is running: write as fast as possible */
    GPtrArray *states; /* of the parts that have been prepared */
};

/* A measure that rules out freezing before the next copy_ahead. */
#define CP_MUST_COPY_AHEAD (1LL << 48)

/* How a part is saved.  Steps are optional; one that fails sets @errp. */
typedef struct CpCaptureOps {
    /* Can this part be saved at all? */
    bool (*check)(Error **errp);
    /* Would a pause now do harm that a later one would not? */
    bool (*too_soon)(void);
    /* Returns what the other steps get, or NULL; without it, they get @cap. */
    void *(*prepare)(CpCapture *cap, Error **errp);
    /* Microseconds that freeze would take now. */
    int64_t (*measure)(void *opaque);
    bool coroutine_fn (*copy_ahead)(void *opaque, Error **errp);
    /* The last moment for work that need not be in the pause. */
    void (*before_pause)(void *opaque);
    /* In the pause: was something plugged, resized or replaced meanwhile? */
    bool (*outdated)(void *opaque);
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
} CpCaptureOps;

extern const CpCaptureOps *const cp_capture_parts[]; /* ends with NULL */

/* The base's map @name, if it has one of @size bytes. */
const CpMapRoot *cp_capture_base(CpCapture *cap, const char *name,
                                 uint64_t size);
/* The same for the origin. */
const CpMapRoot *cp_capture_origin(CpCapture *cap, const char *name,
                                   uint64_t size);
/* In any step: have @data, which this takes, stored just before the commit. */
void cp_capture_put_blob(CpCapture *cap, const char *name, GBytes *data);

/* Who chooses a checkpoint's instant, and how the checkpoint is committed */
struct CpProtocol {
    /*
     * If set, only the protocol's own requests take checkpoints, and all others
     * get this message.  A capture is then neither hurried nor started again.
     */
    const char *refusal;

    /* These three are optional. */
    void (*begin)(CpCapture *cap);
    /* After the parts' prepare.  It may call cp_capture_pass(). */
    bool coroutine_fn (*choose_instant)(CpCapture *cap, Error **errp);
    CpPauseFunc *pause_step;

    /* After the pause, and before the parts' finish. */
    bool coroutine_fn (*frozen)(CpCapture *cap, Error **errp);
    /* @since is as for cp_writer_commit(). */
    bool coroutine_fn (*commit)(CpCapture *cap, int64_t since, Error **errp);
};

/* Have the parts copy ahead once. */
bool coroutine_fn cp_capture_pass(CpCapture *cap, Error **errp);
/* Let the guest run until @early_us before the capture's instant. */
void coroutine_fn cp_capture_await_instant(CpCapture *cap, int64_t early_us);

/* For a CpServeFunc: take a checkpoint, report it, and answer with its id. */
void coroutine_fn cp_take_and_answer(void);
/*
 * Or take one for_inspection, which is not reported.  The caller may have put
 * into @machine what no part knows.  Returns its id, or CP_NO_ID, and then
 * @errp is set unless the VM has just changed under the capture.
 */
int64_t coroutine_fn cp_take_for_inspection(const char *label,
                                            CpMachine *machine, Error **errp);

#endif
