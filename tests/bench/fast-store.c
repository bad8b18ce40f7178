/*
 * For programs that fill a store faster than a VM could
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/store/internal.h"
#include "qapi/error.h"
#include "qemu/timer.h"
#include "fast-store.h"

static int skip_sync(void *file)
{
    return 0;
}

CpStore *open_without_syncs(const char *path)
{
    static CpFsOps ops;
    CpFs *fs = cp_fs_folder(path, true, &error_fatal);

    ops = *fs->ops;
    ops.sync = skip_sync;
    fs->ops = &ops;
    return cp_store_create_fs(fs, path, NULL, &error_fatal);
}

int64_t cpu_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * NANOSECONDS_PER_SECOND + now.tv_nsec;
}
