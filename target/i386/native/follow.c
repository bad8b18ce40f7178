/*
 * Making TCG compute what the hardware does
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/follow.h"
#include "cpu.h"
#include "exec/tb-flush.h"
#include "fpu/softfloat.h"
#include "follow.h"

bool cp_tcg_follows_hardware;

void cp_follow_sse_rules(float_status *status)
{
    if (cp_tcg_follows_hardware) {
        /* Of two NaNs the first wins, and not the larger as in x87. */
        set_float_2nan_prop_rule(float_2nan_prop_ab, status);
        set_float_ftz_detection(float_ftz_after_rounding, status);
    }
}

/* DAZ does not apply to half precision, and its denormals raise no flag. */
float32 cp_follow_from_half(float16 half, float_status *status)
{
    float_status own = *status;
    float32 single;

    set_flush_inputs_to_zero(false, &own);
    single = float16_to_float32(half, true, &own);
    float_raise(get_float_exception_flags(&own) & float_flag_invalid, status);
    return single;
}

/* Nor does FTZ. */
float16 cp_follow_to_half(float32 single, float_status *status)
{
    float_status own = *status;
    float16 half;

    set_flush_to_zero(false, &own);
    half = float32_to_float16(single, true, &own);
    float_raise(get_float_exception_flags(&own), status);
    return half;
}

void cp_tcg_follow_hardware(bool on)
{
    CPUState *cpu;

    if (on == cp_tcg_follows_hardware) {
        return;
    }
    /* The exceptions so far count by the old rules. */
    CPU_FOREACH(cpu) {
        update_mxcsr_from_sse_status(cpu_env(cpu));
        update_mxcsr_status(cpu_env(cpu));
    }
    cp_tcg_follows_hardware = on;
    CPU_FOREACH(cpu) {
        float_status *x87 = &cpu_env(cpu)->fp_status;

        cpu_init_fp_statuses(cpu_env(cpu));
        /* fp-traps.c sets these anew for each instruction. */
        x87->rebias_overflow = x87->rebias_underflow = false;
    }
    if (first_cpu) {
        tb_flush(first_cpu);
    }
}
