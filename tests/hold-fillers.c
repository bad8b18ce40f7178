/*
 * For LD_PRELOAD: a lazy load's fillers read nothing while $HOLD_FILLERS exists
 *
 * QEMU names its threads only with -name debug-threads=on.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t pread64(int fd, void *buf, size_t size, off_t offset)
{
    char name[16];

    prctl(PR_GET_NAME, name);
    while (!strcmp(name, "cp-fill") && !access(getenv("HOLD_FILLERS"), F_OK)) {
        usleep(1000);
    }
    return syscall(SYS_pread64, fd, buf, size, offset);
}
