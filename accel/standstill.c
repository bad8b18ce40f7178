/*
 * Leaving host time out of the clocks of a group's member
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/standstill.h"
#include "system/cpu-timers.h"
#include "system/runstate.h"
#include "system/tcg.h"

static unsigned depth;

void cp_standstill_begin(void)
{
    depth++;
    cpu_disable_ticks();
}

void cp_standstill_end(void)
{
    if (--depth == 0 && runstate_is_live(runstate_get())) {
        cpu_enable_ticks();
    }
}

bool cp_standstill_is_whole(void)
{
    return tcg_enabled() && !icount_enabled();
}
