/*
 * A preloaded library that lets a test say what time of day it is
 *
 * $SET_CLOCK names a file with two 64-bit numbers of microseconds: the time,
 * and how much each reading adds to it.  Only GLib's clock is replaced.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static int64_t *shared;

static void __attribute__((constructor)) map_clock(void)
{
    int fd = open(getenv("SET_CLOCK"), O_RDWR);

    shared = mmap(NULL, 2 * sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED,
                  fd, 0);
    close(fd);
}

int64_t g_get_real_time(void)
{
    return __atomic_add_fetch(&shared[0], shared[1], __ATOMIC_SEQ_CST);
}
