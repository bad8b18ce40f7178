/*
 * For LD_PRELOAD: a signal arrives while pages are being moved or unmerged
 *
 * The file $SIGNAL_MOVES counts the bytes that mremap() moves to a fixed
 * address, and the signals that find no mapping at that address.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static struct {
    int64_t moved;
    int64_t holes;
} *counts;
static void *watched;

static void look(int signal)
{
    int saved = errno;

    counts->holes += !!msync(watched, 1, MS_ASYNC);
    errno = saved;
}

static void __attribute__((constructor)) map_shared(void)
{
    counts = mmap(NULL, sizeof(*counts), PROT_READ | PROT_WRITE, MAP_SHARED,
                  open(getenv("SIGNAL_MOVES"), O_RDWR | O_CLOEXEC), 0);
    sigaction(SIGRTMAX, &(struct sigaction) { .sa_handler = look }, NULL);
}

static timer_t signal_soon(void *address)
{
    static long calls;
    struct itimerspec due = { .it_value.tv_nsec = 5000 * (1 + calls++ % 11) };
    struct sigevent event = {
        .sigev_notify = SIGEV_THREAD_ID,
        .sigev_signo = SIGRTMAX,
        ._sigev_un._tid = gettid(),
    };
    timer_t timer;

    watched = address;
    timer_create(CLOCK_MONOTONIC, &event, &timer);
    timer_settime(timer, 0, &due, NULL);
    return timer;
}

int madvise(void *address, size_t size, int advice)
{
    timer_t timer;
    int result;

    if (advice != MADV_UNMERGEABLE) {
        return syscall(SYS_madvise, address, size, advice);
    }
    timer = signal_soon(address);
    result = syscall(SYS_madvise, address, size, advice);
    timer_delete(timer);
    return result;
}

void *mremap(void *from, size_t size, size_t new_size, int flags, ...)
{
    timer_t timer;
    va_list args;
    void *to;

    if (!(flags & MREMAP_FIXED)) {
        return (void *)syscall(SYS_mremap, from, size, new_size, flags, NULL);
    }
    va_start(args, flags);
    to = va_arg(args, void *);
    va_end(args);
    counts->moved += size;
    timer = signal_soon(to);
    to = (void *)syscall(SYS_mremap, from, size, new_size, flags, to);
    timer_delete(timer);
    return to;
}
