/*
 * Counting the guest's instructions between checkpoints
 *
 * Under KVM, each vCPU thread gets a counter of the host's PMU that runs only
 * in guest mode.  Where that would miss anything, there is no count, and
 * query-cp says why.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <linux/perf_event.h>
#include <sys/syscall.h>
#include "cp/accel/timers.h"
#include "cp/checkpoint/engine/capture.h"
#include "hw/core/cpu.h"
#include "system/cpu-timers.h"
#include "system/kvm.h"

/* Only a host with two kinds of cores has this PMU. */
#define E_CORE_PMU "/sys/bus/event_source/devices/cpu_atom"

typedef struct Counter {
    GArray *fds;
    unsigned cpu_list; /* the vCPU list's generation when @fds were opened */
    int64_t committed; /* the reading at the base, or -1 */
    int64_t frozen; /* the reading in the last pause, or -1 */
    bool lost; /* one of @fds has stopped for good, so new ones are needed */
    const char *problem; /* why there is no count, or NULL */
} Counter;

static void close_fd(void *fd)
{
    close(*(int *)fd);
}

static void counter_free(void *counter)
{
    g_array_unref(((Counter *)counter)->fds);
    g_free(counter);
}

static const char *explain(int error)
{
    switch (error) {
    case EACCES:
    case EPERM:
        return "the host denies its PMU; that takes CAP_PERFMON or "
               "kernel.perf_event_paranoid=1";
    case ENOENT:
    case ENODEV:
    case ENOSYS:
    case EINVAL:
    case EOPNOTSUPP:
        return "the host has no PMU that counts a guest's instructions";
    default:
        return g_strerror(error);
    }
}

static void open_counters(Counter *counter)
{
    /* Pinned: if others take the PMU, reads fail instead of counting short. */
    struct perf_event_attr attr = {
        .type = PERF_TYPE_HARDWARE,
        .size = sizeof(attr),
        .config = PERF_COUNT_HW_INSTRUCTIONS,
        .pinned = true,
        .exclude_host = true,
    };
    CPUState *cpu;

    if (g_file_test(E_CORE_PMU, G_FILE_TEST_EXISTS)) {
        counter->problem = "the host has two kinds of cores, and its PMU would "
                           "count on only one";
        return;
    }
    CPU_FOREACH(cpu) {
        int fd = syscall(__NR_perf_event_open, &attr, cpu->thread_id, -1, -1,
                         PERF_FLAG_FD_CLOEXEC);

        if (fd < 0) {
            counter->problem = explain(errno);
            g_array_set_size(counter->fds, 0);
            return;
        }
        g_array_append_val(counter->fds, fd);
    }
}

static int64_t read_counters(Counter *counter)
{
    int64_t sum = 0;

    for (unsigned i = 0; i < counter->fds->len; i++) {
        uint64_t count;

        if (read(g_array_index(counter->fds, int, i), &count,
                 sizeof(count)) != sizeof(count)) {
            counter->problem = "another user of the host's PMU took the "
                               "counter";
            counter->lost = true;
            return -1;
        }
        sum += count;
    }
    return counter->problem ? -1 : sum;
}

static void *counter_prepare(CpCapture *cap, Error **errp)
{
    Counter *counter = cp_session_get("counter");

    if (counter && !counter->lost &&
        (!kvm_enabled() || counter->cpu_list == cpu_list_generation_id_get())) {
        return cap;
    }
    counter = cp_session_set("counter", g_new0(Counter, 1), counter_free);
    counter->committed = -1;
    counter->cpu_list = cpu_list_generation_id_get();
    counter->fds = g_array_new(false, false, sizeof(int));
    g_array_set_clear_func(counter->fds, close_fd);
    if (kvm_enabled()) {
        open_counters(counter);
    }
    return cap;
}

static bool counter_freeze(void *opaque, Error **errp)
{
    Counter *counter = cp_session_get("counter");
    CpCapture *cap = opaque;

    if (kvm_enabled()) {
        counter->frozen = read_counters(counter);
    } else {
        counter->frozen = icount_enabled() ? cp_timers_instructions() : -1;
    }
    if (cap->continuous && counter->committed >= 0 && counter->frozen >= 0) {
        cap->manifest->instructions = counter->frozen - counter->committed;
    }
    return true;
}

static void counter_end(void *opaque, bool committed)
{
    Counter *counter = cp_session_get("counter");

    if (committed) {
        counter->committed = counter->frozen;
    }
}

const CpCaptureOps cp_capture_counter = {
    .prepare = counter_prepare,
    .freeze = counter_freeze,
    .end = counter_end,
};

static void counter_status(CpStatus *status)
{
    Counter *counter = cp_session_get("counter");

    status->no_count = counter ? g_strdup(counter->problem) : NULL;
}

const CpListener cp_counter_listener = { .status = counter_status };
