/*
 * For LD_PRELOAD: an I/O thread loses its core whenever it wakes another
 *
 * The file $SLOW_WAKE has the microseconds.  QEMU has to name its threads.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static const int64_t *delay_us;

static void __attribute__((constructor)) map_shared(void)
{
    delay_us = mmap(NULL, sizeof(*delay_us), PROT_READ, MAP_SHARED,
                    open(getenv("SLOW_WAKE"), O_RDONLY | O_CLOEXEC), 0);
}

/* An eventfd takes eight bytes. */
ssize_t write(int fd, const void *data, size_t size)
{
    ssize_t done = syscall(SYS_write, fd, data, size);
    char name[16];

    if (done == sizeof(uint64_t) && *delay_us && !prctl(PR_GET_NAME, name) &&
        (!strncmp(name, "IO ", 3) || !strcmp(name, "worker"))) {
        usleep(*delay_us);
    }
    return done;
}
