/*
 * Capturing a debugger's view: the registers, and where memory is mapped
 *
 * The device state has both, but only in a form that takes a VM to read.  These
 * copies are for qemu-cp and run-to-cp; a load does not look at them.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/capture.h"
#include "cp/target/target.h"
#include "exec/address-spaces.h"
#include "exec/memory.h"
#include "hw/core/cpu.h"
#include "system/hostmem.h"

static bool add_mapping(Int128 start, Int128 size, const MemoryRegion *mr,
                        hwaddr offset, void *opaque)
{
    CpMappingList ***tail = opaque;
    CpMapping *mapping;

    /* Flash that is being programmed does not read as its contents. */
    if (!mr->ram_block || !qemu_ram_is_migratable(mr->ram_block) ||
        (mr->rom_device && !mr->romd_mode)) {
        return false;
    }
    mapping = g_new(CpMapping, 1);
    *mapping = (CpMapping) {
        .address = int128_get64(start),
        .size = int128_get64(size),
        .block = g_strdup(qemu_ram_get_idstr(mr->ram_block)),
        .offset = offset,
        .main = object_dynamic_cast(mr->owner, TYPE_MEMORY_BACKEND),
    };
    QAPI_LIST_APPEND(*tail, mapping);
    return false;
}

/* Saving the devices has fetched the registers from the accelerator. */
static bool view_freeze(void *opaque, Error **errp)
{
    GByteArray *vcpus = g_byte_array_new();
    CpCapture *cap = opaque;
    CpMappingList **tail = &cap->machine->memory;
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        CpVcpu vcpu = cp_vcpu_get(cpu);

        g_byte_array_append(vcpus, (void *)&vcpu, sizeof(vcpu));
    }
    cp_capture_put_blob(cap, CP_VCPUS_MAP, g_byte_array_free_to_bytes(vcpus));
    cp_capture_put_blob(cap, CP_REGISTERS_MAP, cp_vcpus_notes());
    cap->machine->long_mode = cp_vcpu_mode(first_cpu) & CP_MODE_64_BIT;

    RCU_READ_LOCK_GUARD();
    flatview_for_each_range(address_space_to_flatview(&address_space_memory),
                            add_mapping, &tail);
    return true;
}

const CpCaptureOps cp_capture_debug_view = { .freeze = view_freeze };
