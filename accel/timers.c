/*
 * Setting QEMU's clocks
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/seqlock.h"
#include "system/cpu-timers.h"
#include "system/cpu-timers-internal.h"
#include "timers.h"

static int64_t earlier_instructions; /* no longer in icount's own count */

static void lock(void)
{
    seqlock_write_lock(&timers_state.vm_clock_seqlock,
                       &timers_state.vm_clock_lock);
}

static void unlock(void)
{
    seqlock_write_unlock(&timers_state.vm_clock_seqlock,
                         &timers_state.vm_clock_lock);
}

/* While the VM is stopped, each clock reads just its offset. */
void cp_timers_set(int64_t virtual_ns, int64_t ticks)
{
    int64_t executed = icount_enabled() ? icount_to_ns(icount_get_raw()) : 0;

    lock();
    timers_state.cpu_ticks_offset = timers_state.cpu_ticks_prev = ticks;
    timers_state.cpu_clock_offset = virtual_ns;
    if (icount_enabled()) {
        qatomic_set_i64(&timers_state.qemu_icount_bias, virtual_ns - executed);
        timers_state.vm_clock_warp_start = -1;
    }
    unlock();
}

void cp_timers_take_back(int64_t ns, int64_t ticks)
{
    lock();
    timers_state.cpu_ticks_offset -= ticks;
    timers_state.cpu_clock_offset -= ns;
    unlock();
}

bool cp_timers_ticking(void)
{
    return timers_state.cpu_ticks_enabled;
}

void cp_timers_skip(int64_t ns)
{
    lock();
    qatomic_set_i64(&timers_state.qemu_icount_bias,
                    timers_state.qemu_icount_bias + ns);
    unlock();
}

void cp_timers_uncount(int64_t count)
{
    earlier_instructions += count;
    lock();
    qatomic_set_i64(&timers_state.qemu_icount,
                    timers_state.qemu_icount - count);
    unlock();
}

void cp_timers_restart_icount(void)
{
    int64_t count = icount_get_raw();

    cp_timers_uncount(count);
    cp_timers_skip(icount_to_ns(count));
}

int64_t cp_timers_instructions(void)
{
    return earlier_instructions + icount_get_raw();
}
