/*
 * RISC-V's "virt" machine: its settings, and the sections of its devices
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/target/virt/virt.h"
#include "cpu.h"
#include "hw/riscv/virt.h"

const CpArch *const cp_arch = &cp_arch_riscv64;

bool cp_target_check(Error **errp)
{
    return cp_virt_check(
        object_dynamic_cast(OBJECT(current_machine), TYPE_RISCV_VIRT_MACHINE),
        first_cpu && RISCV_CPU_GET_CLASS(first_cpu)->misa_mxl_max == MXL_RV64,
        "rv64", errp);
}

/* qemu-lab must allow each key of -machine that is named here. */
CpBoard cp_board(void)
{
    static const char *const properties[] = { "acpi", "graphics", NULL };
    static const char *const fixed[] = { "aclint", "aia", "aia-guests", NULL };

    return (CpBoard) {
        .properties = properties,
        .fixed = fixed,
        /* A reset copies it into RAM, so it is one of the boot images. */
        .firmware_size = -1,
    };
}

const CpSectionTraits cp_board_sections[] = {
    { "riscv_sifive_plic", CP_SECTION_ALWAYS | CP_SECTION_CLEAN },
    { "riscv_aplic", CP_SECTION_ALWAYS | CP_SECTION_CLEAN },
    { "riscv_imsic", CP_SECTION_ALWAYS | CP_SECTION_CLEAN },
    { "riscv_mtimer", CP_SECTION_ALWAYS | CP_SECTION_CLEAN },
    { "goldfish_rtc", CP_SECTION_TIMED },
    { NULL }
};
