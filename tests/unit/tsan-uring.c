/*
 * Telling TSan that a new ring is new memory
 *
 * liburing maps its rings with bare system calls, which TSan does not see.  So
 * where one thread's ring takes the address of one that another has closed,
 * it would report a race.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <liburing.h>
#include <sanitizer/tsan_interface.h>

typeof(io_uring_queue_init) __real_io_uring_queue_init,
                            __wrap_io_uring_queue_init;
typeof(io_uring_queue_exit) __real_io_uring_queue_exit,
                            __wrap_io_uring_queue_exit;

static char address_space;

int __wrap_io_uring_queue_init(unsigned entries, struct io_uring *ring,
                               unsigned flags)
{
    int ret = __real_io_uring_queue_init(entries, ring, flags);

    __tsan_acquire(&address_space);
    return ret;
}

void __wrap_io_uring_queue_exit(struct io_uring *ring)
{
    __tsan_release(&address_space);
    __real_io_uring_queue_exit(ring);
}
