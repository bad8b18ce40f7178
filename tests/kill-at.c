/*
 * A preloaded library that kills its process at the Nth change to a file
 *
 * $KILL_AT names a file with one 64-bit number, which each such call counts
 * down.  The call that brings it to zero is not made, or only in part.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define PAGE 4096
#define REAL(name) ((typeof(&name))dlsym(RTLD_NEXT, #name))

static int64_t *countdown;

static void __attribute__((constructor)) map_countdown(void)
{
    int fd = open(getenv("KILL_AT"), O_RDWR);

    countdown = mmap(NULL, sizeof(*countdown), PROT_READ | PROT_WRITE,
                     MAP_SHARED, fd, 0);
    close(fd);
}

static int is_last(void)
{
    return countdown && __atomic_sub_fetch(countdown, 1, __ATOMIC_SEQ_CST) == 0;
}

static int is_file(int fd)
{
    struct stat st;

    return fd > STDERR_FILENO && !fstat(fd, &st) && S_ISREG(st.st_mode);
}

#define COUNT_IF(condition, type, name, parameters, ...)    \
    type name parameters                                    \
    {                                                       \
        if ((condition) && is_last()) {                     \
            kill(getpid(), SIGKILL);                        \
        }                                                   \
        return REAL(name)(__VA_ARGS__);                     \
    }
#define COUNT(...) COUNT_IF(1, __VA_ARGS__)

COUNT_IF(is_file(fd), ssize_t, write, (int fd, const void *p, size_t n),
         fd, p, n)
COUNT(ssize_t, pwritev64, (int fd, const struct iovec *v, int n, off_t at),
      fd, v, n, at)
COUNT(ssize_t, pwritev64v2,
      (int fd, const struct iovec *v, int n, off_t at, int flags),
      fd, v, n, at, flags)
COUNT(int, fallocate64, (int fd, int mode, off_t at, off_t n), fd, mode, at, n)
COUNT(int, ftruncate64, (int fd, off_t size), fd, size)
COUNT(int, fdatasync, (int fd), fd)
COUNT(int, fsync, (int fd), fd)
COUNT(int, rename, (const char *from, const char *to), from, to)
COUNT(int, renameat, (int a, const char *from, int b, const char *to),
      a, from, b, to)
COUNT(int, unlink, (const char *path), path)
COUNT(int, unlinkat, (int dir, const char *path, int flags), dir, path, flags)

/* A signal can end a write between two pages. */
ssize_t pwrite64(int fd, const void *p, size_t n, off_t at)
{
    if (is_last()) {
        off_t end = (at + n / 2) / PAGE * PAGE;

        REAL(pwrite64)(fd, p, end > at ? end - at : 0, at);
        kill(getpid(), SIGKILL);
    }
    return REAL(pwrite64)(fd, p, n, at);
}
