/*
 * Leaves the main thread waiting for a page as a lazy load ends
 *
 * Linux may miss a fault that comes during UFFDIO_UNREGISTER.  This tries until
 * it does, with the last page of the range, which must be zeros.  The file
 * $LATE_FAULT counts the ranges for which it has succeeded.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/ioctl.h>
#include <linux/userfaultfd.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define PAGE 4096
#define MAX_SPINS 4000
#define PATIENCE_MS 100
#define GIVE_UP_MS 3000

enum { IDLE, READY, GO };

static atomic_int step;
static atomic_int spins;
static atomic_char *page;

static int64_t now_ms(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void spin(int count)
{
    for (int i = 0; i < count; i++) {
        atomic_load(&step);
    }
}

static void touch(int signo)
{
    step = READY;
    while (step != GO) {
        continue;
    }
    spin(spins);
    atomic_load(page);
    step = IDLE;
}

static int has_touched_by(int64_t deadline)
{
    while (step != IDLE && now_ms() < deadline) {
        usleep(10);
    }
    return step == IDLE;
}

static int is_fault_missed(int uffd, struct uffdio_range *range)
{
    syscall(SYS_ioctl, uffd, UFFDIO_REGISTER, &(struct uffdio_register) {
        .range = *range,
        .mode = UFFDIO_REGISTER_MODE_MISSING,
    });
    madvise(page, PAGE, MADV_DONTNEED);
    spins = rand() % MAX_SPINS;
    tgkill(getpid(), getpid(), SIGURG);
    while (step != READY) {
        continue;
    }
    step = GO;
    spin(rand() % MAX_SPINS);
    syscall(SYS_ioctl, uffd, UFFDIO_UNREGISTER, range);
    return !has_touched_by(now_ms() + PATIENCE_MS);
}

static void count_success(void)
{
    int fd = open(getenv("LATE_FAULT"), O_RDWR);
    int64_t *count = mmap(NULL, PAGE, PROT_WRITE, MAP_SHARED, fd, 0);

    ++*count;
    munmap(count, PAGE);
    close(fd);
}

int ioctl(int fd, unsigned long request, void *arg)
{
    struct uffdio_range *range = arg;
    int64_t deadline;

    if (request != UFFDIO_UNREGISTER) {
        return syscall(SYS_ioctl, fd, request, arg);
    }
    /* Those who wait already could not take the signal. */
    syscall(SYS_ioctl, fd, UFFDIO_UNREGISTER, range);
    sigaction(SIGURG, &(struct sigaction) { .sa_handler = touch }, NULL);
    deadline = now_ms() + GIVE_UP_MS;
    while (has_touched_by(deadline) && now_ms() < deadline) {
        page = (atomic_char *)(range->start + range->len - PAGE);
        if (is_fault_missed(fd, range)) {
            count_success();
            break;
        }
    }
    return 0;
}
