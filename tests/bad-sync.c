/*
 * For LD_PRELOAD: the syncs of a disk that stalls, and may then report an error
 *
 * The file $BAD_SYNC has two numbers.  Syncs wait while the first is set.  If
 * the second is, the next one clears it and fails.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct {
    int64_t stall;
    int64_t fail;
} *shared;

static void __attribute__((constructor)) map_shared(void)
{
    shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED,
                  open(getenv("BAD_SYNC"), O_RDWR | O_CLOEXEC), 0);
}

int fdatasync(int fd)
{
    while (__atomic_load_n(&shared->stall, __ATOMIC_SEQ_CST)) {
        usleep(1000);
    }
    if (__atomic_exchange_n(&shared->fail, 0, __ATOMIC_SEQ_CST)) {
        errno = EIO;
        return -1;
    }
    return syscall(SYS_fdatasync, fd);
}
