/*
 * Which x86 instructions are branches
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "disas/capstone.h"
#include "x86.h"

bool cp_insn_is_branch(CPUState *cpu, const uint8_t *code, size_t size)
{
    static const cs_mode modes[] = { CS_MODE_16, CS_MODE_32, CS_MODE_64 };
    static csh decoders[ARRAY_SIZE(modes)];
    static cs_insn *insn;
    static GMutex lock;
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);
    int mode = cp_vcpu_code_bits(cpu) / 32; /* an index of @modes */
    csh *decoder = &decoders[mode];
    uint64_t address = 0;

    if (!*decoder) {
        if (cs_open(CS_ARCH_X86, modes[mode], decoder)) {
            g_error("This Capstone cannot decode x86");
        }
        cs_option(*decoder, CS_OPT_DETAIL, CS_OPT_ON);
        insn = insn ?: cs_malloc(*decoder);
    }
    if (!cs_disasm_iter(*decoder, &code, &size, &address, insn)) {
        return false;
    }
    for (int i = 0; i < insn->detail->groups_count; i++) {
        switch (insn->detail->groups[i]) {
        case CS_GRP_JUMP:
        case CS_GRP_CALL:
        case CS_GRP_RET:
        case CS_GRP_INT:
        case CS_GRP_IRET:
        case CS_GRP_BRANCH_RELATIVE:
            return true;
        }
    }
    return false;
}
