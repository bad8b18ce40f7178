/*
 * Marking a task with events of perf
 *
 * Linux hands such events on to new tasks and programs, and puts them into the
 * vCPU's registers while those run, where the host can see them.  But they all
 * end when the first one's descriptor is closed, which any program may do.  So
 * another process, the keeper, has it, until the last marked task has ended.
 *
 * SPDX-License-Identifier: MIT
 */

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
#include "perf.h"

#define STACK_SIZE 65536

/* The keeper may read it until it has answered. */
typedef struct Order {
    struct perf_event_attr event;
    int count;
    pid_t task;
    int answer; /* a pipe, for 0 or an errno */
} Order;

/* The keeper shares our memory but is unknown to libc, so it uses syscall(). */

static int open_event(struct perf_event_attr event, pid_t task)
{
    event.size = sizeof(event);
    return syscall(SYS_perf_event_open, &event, task, -1, -1, 0);
}

/*
 * poll() tells of an event's end only if that has a buffer.  One that is handed
 * on cannot map its own, but it can use that of another.
 */
static int lend_buffer(const Order *order, int event)
{
    int lender = open_event((struct perf_event_attr) {
        .type = PERF_TYPE_SOFTWARE, .config = PERF_COUNT_SW_DUMMY, .disabled = 1
    }, order->task);

    if (lender < 0 || syscall(SYS_mmap, NULL, 1, PROT_READ, MAP_SHARED, lender,
                              0) == -1) {
        return -1;
    }
    return syscall(SYS_ioctl, event, PERF_EVENT_IOC_SET_OUTPUT, lender);
}

static int keeper(void *opaque)
{
    const Order *order = opaque;
    int answer = order->answer, error = 0;
    struct pollfd last = {};

    syscall(SYS_setsid);
    syscall(SYS_prctl, PR_SET_NAME, "qemucp-keeper");
    syscall(SYS_chdir, "/");
    syscall(SYS_close_range, 0, answer - 1, 0);
    syscall(SYS_close_range, answer + 1, ~0U, 0);
    for (int i = 0; i < order->count && last.fd >= 0; i++) {
        last.fd = open_event(order->event, order->task);
    }
    if (last.fd < 0 || lend_buffer(order, last.fd) < 0) {
        error = errno;
    }
    syscall(SYS_write, answer, &error, sizeof(error));
    if (!error) {
        syscall(SYS_ppoll, &last, 1, NULL, NULL, 0);
    }
    return 0;
}

/* Returns 0 or an errno.  It starts first, so that it is not marked itself. */
static int ask_keeper(Order *order, void *stack)
{
    int ends[2], error = EIO;
    sigset_t all, old;
    pid_t pid;

    if (pipe2(ends, O_CLOEXEC) < 0) {
        return errno;
    }
    order->answer = ends[1];
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    pid = clone(keeper, stack + STACK_SIZE, CLONE_VM, order);
    if (pid < 0) {
        error = errno;
    }
    syscall(SYS_close, ends[1]);
    syscall(SYS_read, ends[0], &error, sizeof(error));
    syscall(SYS_close, ends[0]);
    if (pid > 0 && error) {
        syscall(SYS_wait4, pid, NULL, __WCLONE, NULL);
    }
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    return error;
}

int qemucp_mark_with(struct perf_event_attr event, int count)
{
    /* Each call would use up more of the vCPU's few registers. */
    static __thread bool marked;
    Order order = { event, count, syscall(SYS_gettid) };
    void *stack;
    int error;

    if (marked) {
        return 0;
    }
    stack = mmap(NULL, STACK_SIZE, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stack == MAP_FAILED) {
        return -1;
    }
    order.event.inherit = order.event.pinned = 1;
    error = ask_keeper(&order, stack);
    marked = !error;
    if (error) {
        munmap(stack, STACK_SIZE);
        errno = error;
    }
    return error ? -1 : 0;
}
