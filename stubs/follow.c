/*
 * For a build without target/i386/native/
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/follow.h"
#include "stub.h"

bool cp_tcg_follows_hardware;

STUB(void cp_follow_sse_rules(float_status *status))
STUB(float32 cp_follow_from_half(float16 half, float_status *status), 0)
STUB(float16 cp_follow_to_half(float32 single, float_status *status), 0)
STUB(void cp_gen_sse_begin(int result, int size))
STUB(void cp_gen_sse_end(void))
STUB(void cp_gen_x87_wait(void))
STUB(void cp_gen_x87_mask_all(void))
STUB(void cp_gen_probe_store(struct TCGTemp *address, int size))
