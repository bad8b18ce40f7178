/*
 * Finding a register among TCG's globals
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cpu.h"
#include "tcg/tcg-op.h"
#include "target.h"

/* The translator keeps its own list of the registers' globals private. */
TCGv_i64 cp_vcpu_reg_global(CPUState *cpu, int reg)
{
    intptr_t offset = (void *)&cp_vcpu_regs(cpu)[reg] - (void *)cpu_env(cpu);
    TCGTemp *temp = tcg_ctx->temps;

    for (; temp < tcg_ctx->temps + tcg_ctx->nb_globals; temp++) {
        if (temp->kind == TEMP_GLOBAL && temp->mem_offset == offset) {
            return temp_tcgv_i64(temp);
        }
    }
    /* It is always 0, so only a forged checkpoint makes us test it. */
    return tcg_constant_i64(0);
}
