/*
 * Finding a checkpoint's architecture
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "arch.h"

#define VCPUS_MAP_MAX (16 * MiB)
/* In a CpVcpu, the pc and the flags lie between the registers and the CpMmu. */
#define WORDS_BEFORE_MMU 2

const char *cp_arch_name(const CpMachine *machine)
{
    return machine->arch ?: cp_arch_x86_64.name;
}

const CpArch *cp_arch_of(const CpMachine *machine, Error **errp)
{
    static const CpArch *const all[] = {
        &cp_arch_x86_64, &cp_arch_aarch64, &cp_arch_riscv64
    };
    g_autofree char *shown = NULL;

    for (int i = 0; i < ARRAY_SIZE(all); i++) {
        if (g_str_equal(all[i]->name, cp_arch_name(machine))) {
            return all[i];
        }
    }
    shown = g_strescape(machine->arch, NULL);
    error_setg(errp, "the checkpoint's architecture, '%s', is unknown; use "
               "the version that wrote it", shown);
    return NULL;
}

bool cp_arch_read_mmu(const CpArch *arch, CpStore *store,
                      const CpManifest *manifest, CpMmu *mmu, Error **errp)
{
    g_autoptr(GBytes) vcpus = cp_store_read_blob(store, manifest, CP_VCPUS_MAP,
                                                 VCPUS_MAP_MAX, errp);
    size_t offset = (arch->regs + WORDS_BEFORE_MMU) * sizeof(uint64_t);

    if (!vcpus) {
        return false;
    }
    if (g_bytes_get_size(vcpus) < offset + sizeof(*mmu)) {
        error_setg(errp, "The checkpoint's registers are malformed");
        return false;
    }
    memcpy(mmu, g_bytes_get_data(vcpus, NULL) + offset, sizeof(*mmu));
    return true;
}
