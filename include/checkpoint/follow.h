/*
 * What TCG calls of target/i386/native/: computing what the hardware does
 *
 * Replay logs depend on each result that TCG gives, right or wrong.  So it
 * corrects them only for logs that were recorded on the hardware.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_FOLLOW_H
#define CHECKPOINT_FOLLOW_H

#include "fpu/softfloat-types.h"

struct TCGTemp;

/* It changes only while no vCPU is in translated code. */
extern bool cp_tcg_follows_hardware;

/* Correct the rules for SSE that QEMU has just put in @status. */
void cp_follow_sse_rules(float_status *status);
/* The conversions of F16C. */
float32 cp_follow_from_half(float16 half, float_status *status);
float16 cp_follow_to_half(float32 single, float_status *status);

/*
 * Generate the code that raises unmasked floating-point exceptions.  The first
 * two go around an SSE computation, where nothing else may fault.  @result is
 * the offset in the vCPU's state of the @size bytes that it writes.
 */
void cp_gen_sse_begin(int result, int size);
void cp_gen_sse_end(void);
/* Before an x87 instruction that waits for the one before it. */
void cp_gen_x87_wait(void);
/* After FNSTENV. */
void cp_gen_x87_mask_all(void);
/* Raise now the fault that a store of @size bytes to @address would. */
void cp_gen_probe_store(struct TCGTemp *address, int size);

#endif
