/*
 * Returning to a place in the log that is being played
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/native.h"
#include "cp/accel/timers.h"
#include "qemu/timer.h"
#include "system/cpu-timers.h"
#include "system/replay.h"
#include "replay/replay-internal.h"
#include "replay.h"

struct CpBookmark {
    ReplayState state;
    int64_t virtual_ns;
    CPUState *cpu;
};

/*
 * A stretch moves neither the log nor the clock until its end.  So a bookmark
 * within one is that of its event, which is then simply played again.
 */
static ReplayState before_stretch;

static ReplayState present_state(void)
{
    ReplayState state = replay_state;

    state.file_offset = ftell(replay_file);
    return state;
}

void cp_bookmark_note_stretch(void)
{
    before_stretch = present_state();
}

CpBookmark *cp_bookmark_new(void)
{
    CpBookmark *bookmark = g_new(CpBookmark, 1);

    bookmark->state = cp_native_in_stretch() ? before_stretch : present_state();
    bookmark->virtual_ns = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL);
    bookmark->cpu = cp_replay_vcpu();
    return bookmark;
}

void cp_bookmark_return(const CpBookmark *bookmark)
{
    cp_native_open_log(true);
    cp_replay_fail(NULL);
    replay_state = bookmark->state;
    fseek(replay_file, replay_state.file_offset, SEEK_SET);
    cp_replay_set_vcpu(bookmark->cpu);
    cp_timers_uncount(icount_get_raw() - replay_state.current_icount);
    cp_timers_skip(bookmark->virtual_ns -
                   qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL));
}
