/*
 * Keeping memory on its physical pages
 *
 * The port knows a region only by its physical pages.  If Linux reused them, a
 * load would zero or skip someone else's data.  mlock() does not keep pages
 * from moving, so we register them as an io_uring's buffers.  As the program
 * may be killed at any time, a second process, the keeper, has the ring open
 * too.  It outlives the program, tells the port to drop the regions, and exits.
 *
 * SPDX-License-Identifier: MIT
 */

#include <errno.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>
#include "device.h"

#define PAGEMAP_FRAME ((1ULL << 55) - 1)
#define PAGEMAP_SHARED (1ULL << 61)

/* Under the port's lock */
static int ring = -1;
static int lifeline[2]; /* a pipe; the keeper reads EOF when we exit */
static uint64_t owner;

uint64_t qemucp_key(int slot)
{
    return owner << 32 | (slot + 1);
}

static void close_between(unsigned int first, unsigned int end)
{
    if (first < end) {
        syscall(SYS_close_range, first, end - 1, 0);
    }
}

/* It shares our memory, but libc does not know of it, so it uses syscall(). */
static int keeper(void *unused)
{
    int low = ring < lifeline[0] ? ring : lifeline[0];
    int high = ring < lifeline[0] ? lifeline[0] : ring;
    char byte;

    syscall(SYS_setsid);
    syscall(SYS_prctl, PR_SET_NAME, "qemucp-keeper");
    close_between(0, low);
    close_between(low + 1, high);
    close_between(high + 1, ~0U);
    syscall(SYS_read, lifeline[0], &byte, 1);
    qemucp_port_write(CP_PORT_DROP, qemucp_key(-1));
    return 0;
}

static int start_keeper(void)
{
    static char stack[65536] __attribute__((aligned(16)));
    sigset_t all, old;
    int pid;

    if (pipe2(lifeline, O_CLOEXEC) < 0) {
        return -1;
    }
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    pid = clone(keeper, stack + sizeof(stack), CLONE_VM, NULL);
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    close(lifeline[0]);
    if (pid < 0) {
        close(lifeline[1]);
        return -1;
    }
    /* Unlike our own pid, this is not used again while the regions last. */
    owner = pid;
    return 0;
}

static int open_ring(void)
{
    struct iovec empty[QEMUCP_PINS] = {};
    struct io_uring_params params = {};

    ring = syscall(SYS_io_uring_setup, 1, &params);
    if (ring >= 0 &&
        (syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, empty,
                 QEMUCP_PINS) < 0 || start_keeper() < 0)) {
        close(ring);
        ring = -1;
    }
    return ring;
}

void qemucp_forget_pins(void)
{
    if (ring >= 0) {
        close(ring);
        close(lifeline[1]);
        ring = -1;
    }
}

static int set_buffer(unsigned int slot, void *addr, size_t len)
{
    struct iovec buffer = { addr, len };
    struct io_uring_rsrc_update2 update = {
        .offset = slot,
        .data = (uintptr_t)&buffer,
        .nr = 1,
    };

    return syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS_UPDATE,
                   &update, sizeof(update)) < 0 ? -1 : 0;
}

static int read_pagemap(const void *addr, uint64_t *entries, size_t count)
{
    int fd = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    ssize_t size = count * sizeof(*entries), done;

    if (fd < 0) {
        return -1;
    }
    errno = EFAULT; /* a short read has left the address space */
    done = pread(fd, entries, size,
                 (uintptr_t)addr / CP_PORT_PAGE * sizeof(*entries));
    close(fd);
    return done == size ? 0 : -1;
}

uint64_t *qemucp_frames(const void *addr, size_t count)
{
    uint64_t *frames = calloc(count, sizeof(*frames));

    if (!frames || read_pagemap(addr, frames, count) < 0) {
        free(frames);
        return NULL;
    }
    for (size_t i = 0; i < count; i++) {
        frames[i] &= PAGEMAP_FRAME;
        /* Without CAP_SYS_ADMIN, frame numbers read as 0. */
        if (!frames[i]) {
            free(frames);
            errno = EPERM;
            return NULL;
        }
    }
    return frames;
}

/* Before 6.5, io_uring refuses file-backed mappings, such as static data. */
static int make_anonymous(void *page)
{
    uint64_t entry;
    void *copy;

    if (madvise(page, CP_PORT_PAGE, MADV_POPULATE_WRITE) < 0 ||
        read_pagemap(page, &entry, 1) < 0) {
        return -1;
    }
    if (entry & PAGEMAP_SHARED) {
        errno = EOPNOTSUPP;
        return -1;
    }
    copy = mmap(NULL, CP_PORT_PAGE, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) {
        return -1;
    }
    if (mremap(memcpy(copy, page, CP_PORT_PAGE), CP_PORT_PAGE, CP_PORT_PAGE,
               MREMAP_MAYMOVE | MREMAP_FIXED, page) == MAP_FAILED) {
        munmap(copy, CP_PORT_PAGE);
        return -1;
    }
    return 0;
}

int qemucp_pin(unsigned int slot, void *addr, size_t len)
{
    if (ring < 0 && open_ring() < 0) {
        return -1;
    }
    if (set_buffer(slot, addr, len) == 0) {
        return 0;
    }
    if (errno != EOPNOTSUPP) {
        return -1;
    }
    /* Replace only the pages that are refused: others may be pinned already. */
    for (size_t at = 0; at < len; at += CP_PORT_PAGE) {
        if (set_buffer(slot, addr + at, CP_PORT_PAGE) < 0 &&
            make_anonymous(addr + at) < 0) {
            qemucp_unpin(slot);
            return -1;
        }
    }
    return set_buffer(slot, addr, len);
}

void qemucp_unpin(unsigned int slot)
{
    int error = errno;

    set_buffer(slot, NULL, 0);
    errno = error;
}
