/*
 * The replay log, cut at each checkpoint
 *
 * Stock code reads and writes replay_file.  Here that is a stream over memory.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/aio.h"
#include "checkpoint/replay.h"
#include "cp/checkpoint/engine/capture.h"
#include "cp/checkpoint/format/format.h"
#include "cp/migration/devices.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-visit-checkpoint-machine.h"
#include "qemu/error-report.h"
#include "qemu/seqlock.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "system/cpu-timers.h"
#include "system/cpu-timers-internal.h"
#include "system/replay.h"
#include "system/runstate.h"
#include "system/system.h"
#include "replay/replay-internal.h"
#include "replay.h"

#define LOG_MAX (1 * GiB)

bool cp_replay_on;

static struct {
    /* Since the latest checkpoint; NULL if there is none, or a part is lost */
    GByteArray *recorded;
    GBytes *frozen; /* that of the checkpoint in progress */
    bool cut; /* by the checkpoint in progress */

    GBytes *played;
    size_t position;

    int64_t earlier_instructions;
} events;

static void forget_recorded(void)
{
    g_clear_pointer(&events.recorded, g_byte_array_unref);
}

static ssize_t log_write(void *cookie, const char *data, size_t size)
{
    if (events.recorded && events.recorded->len + size > LOG_MAX) {
        warn_report("This interval has more than 1 GiB of input, and will not "
                    "replay exactly; take checkpoints more often");
        forget_recorded();
    }
    if (events.recorded) {
        g_byte_array_append(events.recorded, (const void *)data, size);
    }
    return size;
}

static ssize_t log_read(void *cookie, char *buf, size_t size)
{
    size_t total = 0;
    const char *data = events.played ? g_bytes_get_data(events.played, &total)
                                     : NULL;

    /* Stock code exits at the end of a file. */
    if (events.position == total) {
        *buf = EVENT_END;
        return 1;
    }
    size = MIN(size, total - events.position);
    memcpy(buf, data + events.position, size);
    events.position += size;
    return size;
}

static void start_stream(void)
{
    cookie_io_functions_t io = { .read = log_read, .write = log_write };
    bool play = replay_mode == REPLAY_MODE_PLAY;

    if (replay_file) {
        fclose(replay_file);
    }
    replay_file = fopencookie(NULL, play ? "r" : "w", io);
    replay_state = (ReplayState) { .data_kind = -1 };
    replay_init_events();
    if (play) {
        replay_fetch_data_kind();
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

int64_t cp_replay_instructions(void)
{
    return events.earlier_instructions + icount_get_raw();
}

/* Events are named by the count, so each log starts from 0. */
static void restart_count(void)
{
    int64_t count = icount_get_raw();

    events.earlier_instructions += count;
    seqlock_write_lock(&timers_state.vm_clock_seqlock,
                       &timers_state.vm_clock_lock);
    qatomic_set_i64(&timers_state.qemu_icount, 0);
    qatomic_set_i64(&timers_state.qemu_icount_bias,
                    timers_state.qemu_icount_bias + icount_to_ns(count));
    seqlock_write_unlock(&timers_state.vm_clock_seqlock,
                         &timers_state.vm_clock_lock);
    start_stream();
}

bool cp_replay_open(CpStore *store, const CpManifest *manifest, Error **errp)
{
    g_clear_pointer(&events.played, g_bytes_unref);
    events.position = 0;
    if (manifest) {
        events.played = cp_store_read_blob(store, manifest, CP_REPLAY_MAP,
                                           LOG_MAX, errp);
    }
    restart_count();
    return events.played || !manifest;
}

bool cp_replay_at_end(void)
{
    return replay_mode == REPLAY_MODE_PLAY &&
           replay_state.data_kind == EVENT_END;
}

/* Loading these adds requests or resources to those that they have. */
static bool needs_reset_to_load(const CpSection *section)
{
    return g_str_has_suffix(section->name, "/scsi-disk") ||
           g_str_has_suffix(section->name, "/virtio-gpu");
}

static bool reload(const CpSectionList *all, GBytes *devices, Error **errp)
{
    const uint8_t *data = g_bytes_get_data(devices, NULL);
    g_autoptr(CpSectionList) sections = NULL;
    CpSectionList **tail = &sections;
    GByteArray *array = g_byte_array_sized_new(g_bytes_get_size(devices));
    g_autoptr(GBytes) kept = NULL;

    for (; all; data += all->value->size, all = all->next) {
        if (!needs_reset_to_load(all->value)) {
            QAPI_LIST_APPEND(tail, QAPI_CLONE(CpSection, all->value));
            g_byte_array_append(array, data, all->value->size);
        }
    }
    kept = g_byte_array_free_to_bytes(array);
    return cp_devices_reload(sections, kept, errp);
}

/*
 * A loaded device is not quite the one that was saved: e1000 rearms a timer,
 * HPET forgets its last tick, the TLB is empty.  So the recording loads too.
 */
bool cp_replay_settle(const CpSectionList *sections, GBytes *devices,
                      Error **errp)
{
    bool ticking = timers_state.cpu_ticks_enabled;
    bool ok;

    /* A NIC may have been plugged in. */
    cp_replay_net_init();
    cp_replay_net_purge();
    cpu_disable_ticks();
    ok = reload(sections, devices, errp);
    if (ticking) {
        cpu_enable_ticks();
    }
    return ok;
}

static const char *obstacle(void)
{
    return cp_machine_cpus() > 1 ? "more than one vCPU" :
           icount_enabled() != ICOUNT_PRECISE ? "-icount shift=auto" :
           rtc_clock != QEMU_CLOCK_VIRTUAL ? "an RTC without clock=vm" : NULL;
}

static bool replay_check(Error **errp)
{
    if (replay_mode == REPLAY_MODE_PLAY) {
        error_setg(errp, "A VM that replays cannot be checkpointed; start "
                   "without rr=replay");
        return false;
    }
    if (cp_replay_on && obstacle()) {
        error_setg(errp, "A run with %s cannot be recorded exactly",
                   obstacle());
        return false;
    }
    return true;
}

static void *replay_prepare(CpCapture *cap, Error **errp)
{
    events.cut = false;
    return cap;
}

static bool replay_freeze(void *opaque, Error **errp)
{
    CpCapture *cap = opaque;

    if (!cp_replay_on) {
        return true;
    }
    replay_save_instructions();
    restart_count();
    if (events.recorded && cap->continuous) {
        events.frozen =
            g_byte_array_free_to_bytes(g_steal_pointer(&events.recorded));
    }
    forget_recorded();
    events.recorded = g_byte_array_new();
    events.cut = true;
    return cp_replay_settle(cap->machine->sections, cap->devices, errp);
}

static bool coroutine_fn replay_finish_capture(void *opaque, Error **errp)
{
    if (events.frozen) {
        cp_capture_put_blob(opaque, CP_REPLAY_MAP, events.frozen);
    }
    return true;
}

static void replay_end(void *opaque, bool committed)
{
    g_clear_pointer(&events.frozen, g_bytes_unref);
    if (events.cut && !committed) {
        forget_recorded();
    }
}

const CpCaptureOps cp_capture_replay = {
    .check = replay_check,
    .prepare = replay_prepare,
    .freeze = replay_freeze,
    .finish = replay_finish_capture,
    .end = replay_end,
    .stop = forget_recorded,
};
