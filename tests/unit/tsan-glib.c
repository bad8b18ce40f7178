/*
 * Telling TSan, which cannot see into GLib, of the order that its counts give
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sanitizer/tsan_interface.h>

typedef void Release(void *box, GDestroyNotify clear);

Release __real_g_atomic_rc_box_release_full;
Release __wrap_g_atomic_rc_box_release_full;

static __thread GDestroyNotify clearing;

static void clear_after_all(void *box)
{
    __tsan_acquire(box);
    clearing(box);
}

void __wrap_g_atomic_rc_box_release_full(void *box, GDestroyNotify clear)
{
    clearing = clear;
    __tsan_release(box);
    __real_g_atomic_rc_box_release_full(box, clear_after_all);
}
