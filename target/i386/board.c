/*
 * The PC and the microvm: their settings, and the sections of their devices
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/i386/x86.h"
#include "x86.h"

const CpArch *const cp_arch = &cp_arch_x86_64;

bool cp_target_check(Error **errp)
{
    return true;
}

/* qemu-lab must allow each key of -machine that is named here. */
CpBoard cp_board(void)
{
    static const char *const properties[] = {
        "acpi", "default-bus-bypass-iommu", "fd-bootchk", "graphics", "hmat",
        "hpet", "i8042", "ioapic2", "isa-serial", "max-fw-size",
        "max-ram-below-4g", "nvdimm", "pcie", "pic", "pit", "rtc", "sata",
        "smbus", "vmport", "x-option-roms", "x-south-bridge", NULL
    };
    X86MachineState *ms = X86_MACHINE(current_machine);

    return (CpBoard) {
        .properties = properties,
        /* "auto" would mean something else under the other accelerator. */
        .setting = x86_machine_is_smm_enabled(ms) ? "smm=on" : "smm=off",
        .cpu_id_property = "apic-id",
        .implied_rom = "kvmvapic.bin",
        .firmware_size = ms->bios.ram_block ? memory_region_size(&ms->bios)
                                            : -1,
    };
}

const CpSectionTraits cp_board_sections[] = {
    { "apic", CP_SECTION_ALWAYS | CP_SECTION_CLEAN },
    { "ioapic", CP_SECTION_ALWAYS | CP_SECTION_CLEAN },
    { "i8259", CP_SECTION_ALWAYS | CP_SECTION_TIMED },
    { "i8254", CP_SECTION_ALWAYS | CP_SECTION_CLEAN },
    { "PIIX3", CP_SECTION_ALWAYS },
    { "mc146818rtc", CP_SECTION_TIMED },
    { "hpet", CP_SECTION_TIMED },
    { "pckbd" },
    { "ps2kbd" },
    { "piix4_pm" },
    { "ib700_wdt" },
    { NULL }
};
