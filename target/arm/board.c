/*
 * Arm's "virt" machine: its settings, and the sections of its devices
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/target/virt/virt.h"
#include "cpu.h"
#include "hw/arm/virt.h"

const CpArch *const cp_arch = &cp_arch_aarch64;

bool cp_target_check(Error **errp)
{
    return cp_virt_check(
        object_dynamic_cast(OBJECT(current_machine), TYPE_VIRT_MACHINE),
        first_cpu && arm_feature(cpu_env(first_cpu), ARM_FEATURE_AARCH64),
        "cortex-a72", errp);
}

/* qemu-lab must allow each key of -machine that is named here. */
CpBoard cp_board(void)
{
    static const char *const properties[] = {
        "acpi", "compact-highmem", "dtb-randomness", "graphics", "highmem-ecam",
        "highmem-mmio", "highmem-redists", NULL
    };
    static const char *const fixed[] = {
        "default-bus-bypass-iommu", "gic-version", "highmem",
        "highmem-mmio-size", "iommu", "its", "mte", "ras", "secure",
        "virtualization", NULL
    };

    return (CpBoard) {
        .properties = properties,
        .fixed = fixed,
        /* With firmware there are other devices.  Its bytes are in flash. */
        .firmware_size = current_machine->firmware ? 0 : -1,
    };
}

const CpSectionTraits cp_board_sections[] = {
    { "arm_gic", CP_SECTION_ALWAYS | CP_SECTION_CLEAN },
    { "arm_gicv3", CP_SECTION_ALWAYS | CP_SECTION_CLEAN },
    { "arm_gicv3_its" },
    { "pl011" },
    { "pl031", CP_SECTION_ALWAYS | CP_SECTION_TIMED },
    { "smmuv3", CP_SECTION_ALWAYS },
    { NULL }
};
