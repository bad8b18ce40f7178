/*
 * The replay log, cut at each checkpoint
 *
 * Stock code reads and writes replay_file.  Here that is a stream over memory.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/aio.h"
#include "checkpoint/native.h"
#include "cp/accel/timers.h"
#include "cp/checkpoint/engine/capture.h"
#include "cp/checkpoint/engine/load.h"
#include "cp/migration/devices.h"
#include "hw/core/cpu.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "system/cpu-timers.h"
#include "system/replay.h"
#include "system/runstate.h"
#include "system/system.h"
#include "replay/replay-internal.h"
#include "replay.h"

#define LOG_MAX (1 * GiB)
/* A replay waits for no other thread, so this many idle turns are fatal. */
#define STUCK_TURNS 1000
/* Only as a log's first event: it was recorded with the TLB of tlb.c. */
#define EVENT_OWN_TLB (EVENT_CHECKPOINT + CHECKPOINT_CLOCK_WARP_ACCOUNT)

bool cp_replay_on;
bool cp_replay_settling;

static bool cut; /* the capture in progress has begun a new log */
static GBytes *played;
static bool old; /* it is of the release of format 1 */
static size_t position;
static const char *failure;
static uint64_t progress; /* as of the last turn */
static int stuck_turns;

/*
 * The session's "recorded" is the replay log since the latest checkpoint, if
 * that is complete.  The main loop has the replay lock whenever it changes it.
 */
static void forget_recorded(void)
{
    cp_session_set("recorded", NULL, NULL);
}

static ssize_t log_write(void *cookie, const char *data, size_t size)
{
    GByteArray *recorded = cp_session_get("recorded");

    if (recorded && recorded->len + size > LOG_MAX) {
        warn_report("This interval has more than 1 GiB of input, and will not "
                    "replay exactly; take checkpoints more often");
        forget_recorded();
    } else if (recorded) {
        g_byte_array_append(recorded, (const void *)data, size);
    }
    return size;
}

static ssize_t log_read(void *cookie, char *buf, size_t size)
{
    size_t total = 0;
    const char *data = played ? g_bytes_get_data(played, &total) : NULL;

    /* Stock code exits at the end of a file. */
    if (position == total) {
        *buf = EVENT_END;
        return 1;
    }
    size = MIN(size, total - position);
    memcpy(buf, data + position, size);
    position += size;
    return size;
}

/* Only for ftell(), and for going back to what that has said. */
static int log_seek(void *cookie, off64_t *offset, int whence)
{
    *offset = position = *offset + (whence == SEEK_CUR ? position : 0);
    return 0;
}

static void start_stream(void)
{
    cookie_io_functions_t io = {
        .read = log_read, .write = log_write, .seek = log_seek
    };
    bool play = replay_mode == REPLAY_MODE_PLAY;

    if (replay_file) {
        fclose(replay_file);
    }
    position = 0;
    replay_file = fopencookie(NULL, play ? "r" : "w", io);
    replay_state = (ReplayState) { .data_kind = -1 };
    replay_init_events();
    cp_replay_set_vcpu(NULL);
    if (play) {
        replay_fetch_data_kind();
    } else {
        replay_put_event(EVENT_OWN_TLB);
    }
    old = played && replay_state.data_kind != EVENT_OWN_TLB;
    cp_tlb_choose(old);
    if (replay_state.data_kind == EVENT_OWN_TLB) {
        replay_finish_event();
    }
}

static void machine_done(Notifier *notifier, void *data)
{
    cp_replay_net_init();
}

void cp_replay_enable(int mode)
{
    static Notifier done = { .notify = machine_done };

    cp_replay_on = true;
    cp_device_bh_context = aio_context_new(&error_fatal);
    replay_mode = mode;
    replay_mutex_init();
    runstate_replay_enable();
    start_stream();
    qemu_add_machine_init_done_notifier(&done);
}

/* Events are placed by the instruction count, so each log starts it from 0. */
static void restart_count(void)
{
    cp_timers_restart_icount();
    start_stream();
}

bool cp_replay_open(CpStore *store, const CpManifest *manifest, Error **errp)
{
    g_clear_pointer(&played, g_bytes_unref);
    if (manifest) {
        played = cp_store_read_blob(store, manifest, CP_REPLAY_MAP, LOG_MAX,
                                    errp);
    }
    restart_count();
    cp_replay_fail(NULL);
    cp_native_open_log(!played);
    return played || !manifest;
}

void cp_replay_fail(const char *reason)
{
    failure = reason;
    stuck_turns = 0;
    if (reason) {
        replay_state.data_kind = EVENT_END;
        replay_state.instruction_count = 0;
    }
}

bool cp_replay_has_random(void)
{
    if (!cp_replay_on) {
        return true;
    }
    if (!played) {
        return false;
    }
    replay_account_executed_instructions();
    if (replay_next_event_is(EVENT_RANDOM)) {
        return true;
    }
    /* The main loop draws them for a load's reset, which is in no log. */
    if (current_cpu && !failure) {
        cp_replay_fail("the replay diverged: the guest asks for random numbers "
                       "that its log does not have");
    }
    return false;
}

void cp_replay_expect_progress(void)
{
    /* The log's own count stands still during a native stretch. */
    uint64_t now = cp_timers_instructions() + replay_state.current_event;

    if (now != progress || qemu_reset_requested_get()) {
        progress = now;
        stuck_turns = 0;
    } else if (++stuck_turns == STUCK_TURNS) {
        cp_replay_fail("the replay diverged: the guest does not do what its "
                       "log has next");
    }
}

void cp_replay_go_live(void)
{
    replay_mode = REPLAY_MODE_RECORD;
    cp_replay_open(NULL, NULL, &error_abort);
}

const char *cp_replay_failure(void)
{
    return failure;
}

bool cp_replay_is_old(void)
{
    return old;
}

bool cp_replay_at_end(void)
{
    return replay_mode == REPLAY_MODE_PLAY &&
           replay_state.data_kind == EVENT_END;
}

/*
 * A loaded device is not quite the one that was saved: e1000 rearms a timer,
 * HPET forgets its last tick, the TLB is empty.  So a recording reloads its
 * devices at each checkpoint, and goes on from the same state as its replay.
 */
bool cp_replay_settle(const CpSectionList *sections, GBytes *devices,
                      Error **errp)
{
    bool ticking = cp_timers_ticking();
    bool ok;

    /* A NIC may have been plugged in. */
    cp_replay_net_init();
    cp_replay_net_purge();
    cpu_disable_ticks();
    cp_replay_settling = true;
    ok = cp_devices_reload(sections, devices, errp);
    cp_replay_settling = false;
    if (ticking) {
        cpu_enable_ticks();
    }
    return ok;
}

static bool replay_check(Error **errp)
{
    if (replay_mode == REPLAY_MODE_PLAY) {
        error_setg(errp, "A VM that replays cannot be checkpointed; start "
                   "without rr=replay");
        return false;
    }
    return !cp_replay_on || cp_replay_check_machine(errp);
}

static bool replay_freeze(void *opaque, Error **errp)
{
    CpCapture *cap = opaque;
    GByteArray *recorded;

    if (!cp_replay_on) {
        return true;
    }
    replay_save_instructions();
    restart_count();
    recorded = cp_session_get("recorded");
    if (recorded && cap->continuous) {
        cp_capture_put_blob(cap, CP_REPLAY_MAP, g_byte_array_free_to_bytes(
                                g_byte_array_ref(recorded)));
    }
    cp_session_set("recorded", g_byte_array_new(),
                   (GDestroyNotify)g_byte_array_unref);
    cut = true;
    return cp_replay_settle(cap->machine->sections,
                            g_hash_table_lookup(cap->blobs, CP_DEVICES_MAP),
                            errp);
}

static void replay_end(void *cap, bool committed)
{
    if (cut && !committed) {
        forget_recorded();
    }
    cut = false;
}

const CpCaptureOps cp_capture_replay = {
    .check = replay_check,
    .freeze = replay_freeze,
    .end = replay_end,
};

static bool replay_check_vm(Error **errp)
{
    if (replay_mode != REPLAY_MODE_NONE && !cp_replay_on) {
        error_setg(errp, "A record/replay log in a file cannot follow "
                   "checkpoints; leave out rrfile= to keep it in them");
        return false;
    }
    return true;
}

/* The log is cut at each checkpoint, and has to know at once if one fails. */
static bool replay_forbids_overlap(void)
{
    return cp_replay_on;
}

/* A replay has to start from just the state that was recorded. */
static bool replay_plan_load(CpLoad *load, Error **errp)
{
    load->verbatim = cp_replay_on;
    return true;
}

static void replay_loaded(const CpLoad *load)
{
    cp_replay_forget_slice();
}

const CpListener cp_replay_listener = {
    .check_vm = replay_check_vm,
    .forbids_overlap = replay_forbids_overlap,
    .plan_load = replay_plan_load,
    .loaded = replay_loaded,
};
