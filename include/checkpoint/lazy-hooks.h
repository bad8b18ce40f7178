/*
 * What disks, networks and character devices ask of a lazy load; see patches/
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_LAZY_HOOKS_H
#define CHECKPOINT_LAZY_HOOKS_H

#include "qemu/atomic.h"

/* Set while a lazy load may fail or has.  The tools leave it NULL. */
extern bool (*cp_lazy_output_check)(const struct iovec *iov, int iovcnt);

/*
 * Has a page failed to load, so that nothing may leave the VM any more?  Brings
 * in the pages of @iov first.  Any thread may call this.
 */
static inline bool cp_lazy_bars_output(const struct iovec *iov, int iovcnt)
{
    bool (*check)(const struct iovec *, int) =
        qatomic_read(&cp_lazy_output_check);

    return check && check(iov, iovcnt);
}

static inline bool cp_lazy_bars_buffer(const void *buf, size_t size)
{
    return cp_lazy_bars_output(&(struct iovec) { (void *)buf, size }, 1);
}

#endif
