/*
 * For a build without checkpoint/travel/
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/travel.h"
#include "stub.h"

const CpListener cp_travel_listener;
bool cp_travelling;

static void *refuse(Error **errp)
{
    stub_refuse("replay-cp", errp);
    return NULL;
}

void cp_travel_seek_soon(int64_t instructions, Error **errp)
{
    refuse(errp);
}

STUB(bool coroutine_fn cp_travel_begin(const struct CpReplayOptions *opts,
                                       Error **errp), refuse(errp))
STUB(bool coroutine_fn cp_travel_seek(const struct CpSeekOptions *opts,
                                      Error **errp), refuse(errp))
STUB(bool coroutine_fn cp_travel_leave(Error **errp), refuse(errp))
STUB(struct CpPosition *cp_travel_position(Error **errp), refuse(errp))
STUB(char *cp_travel_describe(Error **errp), refuse(errp))
STUB(void cp_travel_stop(RunState state))
STUB(void cp_travel_continue(void))
STUB(int64_t cp_travel_count(void), -1)
STUB(bool cp_travel_guards_devices(void), false)
STUB(void cp_trail_note(uint64_t address, const void *data, size_t size))
STUB(bool cp_gdb_takes_packet(const char *packet), false)
STUB(void cp_gdb_interrupts(void))
STUB(bool cp_gdb_answers_reverse(void), false)
STUB(bool cp_points_may_break(vaddr pc), false)
STUB(void cp_points_translate(struct DisasContextBase *db))
STUB(int cp_points_watched(vaddr addr, vaddr len), 0)
STUB(void cp_points_accessed(CPUState *cpu, vaddr addr, vaddr len, int flags,
                             uintptr_t ra))
