/*
 * For a build without target/i386/native/
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/native.h"
#include "stub.h"

static bool check_start(const CpStartOptions *opts, Error **errp)
{
    return !opts->native || stub_refuse("native recording", errp);
}

const CpListener cp_native_listener = { .check_start = check_start };
const CpCaptureOps cp_capture_native;
bool cp_native_recording;

STUB(bool cp_native_between_blocks(CPUState *cpu), false)
STUB(void cp_native_code_protected(uint64_t page))
STUB(void cp_native_code_written(uint64_t page))
STUB(void cp_native_open_log(bool empty))
STUB(bool cp_native_log(void), false)
STUB(void cp_native_play(CPUState *cpu))
STUB(bool cp_native_in_stretch(void), false)
STUB(void cp_native_ran(void))
STUB(void cp_native_translate(struct DisasContextBase *db))
STUB(void cp_native_translate_end(struct DisasContextBase *db))
