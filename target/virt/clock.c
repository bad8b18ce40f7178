/*
 * The guest's clocks across a load
 *
 * Its timers follow QEMU's virtual clock.  But its performance counters also
 * show a count of instructions, and QEMU's own starts from 0 in each process
 * and with each replay log.  So a checkpoint has the count that the guest saw.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "cp/accel/timers.h"
#include "migration/vmstate.h"
#include "qemu/timer.h"
#include "system/cpu-timers.h"
#include "virt.h"

/* The clocks at one instant */
typedef struct Reading {
    int64_t virtual_ns;
    int64_t ticks; /* cpu_get_ticks() */
    uint64_t instructions;
} Reading;

/* What vmstate_cp_clock saves from and loads into */
static Reading section;
void *const cp_clock_opaque = &section;

/* It changes only while the vCPUs are stopped. */
static uint64_t instructions_offset;

static uint64_t own_count(void)
{
    return icount_enabled() ? cp_timers_instructions()
                            : qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL);
}

uint64_t cp_clock_instructions(void)
{
    return own_count() + instructions_offset;
}

void cp_clock_take_back(int64_t ns)
{
    /* No guest of these machines sees the host's ticks. */
    cp_timers_take_back(ns, 0);
}

static int clock_pre_save(void *opaque)
{
    *(Reading *)opaque = (Reading) {
        .virtual_ns = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL),
        .ticks = cpu_get_ticks(),
        .instructions = cp_clock_instructions(),
    };
    return 0;
}

static int clock_post_load(void *opaque, int version_id)
{
    const Reading *r = opaque;

    if (r->virtual_ns < 0) {
        return -EINVAL;
    }
    cp_timers_set(r->virtual_ns, r->ticks);
    instructions_offset = r->instructions - own_count();
    return 0;
}

const VMStateDescription vmstate_cp_clock = {
    .name = "checkpoint/clock",
    .version_id = 1,
    .minimum_version_id = 1,
    .pre_save = clock_pre_save,
    .post_load = clock_post_load,
    .fields = (const VMStateField[]) {
        VMSTATE_INT64(virtual_ns, Reading),
        VMSTATE_INT64(ticks, Reading),
        VMSTATE_UINT64(instructions, Reading),
        VMSTATE_END_OF_LIST()
    },
};

static bool offset_needed(void *opaque)
{
    return instructions_offset;
}

/* savevm and migration must carry the offset along. */
static const VMStateDescription vmstate_offset = {
    .name = "cp-clock",
    .version_id = 1,
    .minimum_version_id = 1,
    .needed = offset_needed,
    .fields = (const VMStateField[]) {
        {
            .name = "instructions_offset",
            .size = sizeof(instructions_offset),
            .info = &vmstate_info_uint64,
            .flags = VMS_SINGLE,
        },
        VMSTATE_END_OF_LIST()
    },
};

void cp_target_init(void)
{
    vmstate_register(NULL, 0, &vmstate_offset, &instructions_offset);
}
