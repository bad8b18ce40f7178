/*
 * Capturing a debugger's view: the registers, and where memory is mapped
 *
 * The device state has both, but only in a form that takes a VM to read.  These
 * copies are for qemu-cp; a load does not look at them.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/capture.h"
#include "checkpoint/machine.h"
#include "cpu.h"
#include "exec/address-spaces.h"
#include "exec/memory.h"
#include "system/hostmem.h"

typedef struct ViewCapture {
    CpCapture *cap;
    GByteArray *notes;
    CpMappingList **tail;
} ViewCapture;

static void *view_prepare(CpCapture *cap, Error **errp)
{
    ViewCapture *vc = g_new(ViewCapture, 1);

    *vc = (ViewCapture) { cap, g_byte_array_new(), &cap->machine->memory };
    return vc;
}

static int add_note(const void *note, size_t size, void *notes)
{
    g_byte_array_append(notes, note, size);
    return 0;
}

static bool add_mapping(Int128 start, Int128 size, const MemoryRegion *mr,
                        hwaddr offset, void *opaque)
{
    ViewCapture *vc = opaque;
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
    QAPI_LIST_APPEND(vc->tail, mapping);
    return false;
}

/* Saving the devices has fetched the registers from the accelerator. */
static bool view_freeze(void *opaque, Error **errp)
{
    ViewCapture *vc = opaque;
    CPUState *cpu;

    /* On x86 the notes of both ELF classes are alike, and cannot fail. */
    CPU_FOREACH(cpu) {
        cpu_write_elf64_note(add_note, cpu, cpu->cpu_index + 1, vc->notes);
    }
    CPU_FOREACH(cpu) {
        cpu_write_elf64_qemunote(add_note, cpu, vc->notes);
    }
    vc->cap->machine->long_mode = cpu_env(first_cpu)->hflags & HF_LMA_MASK;

    RCU_READ_LOCK_GUARD();
    flatview_for_each_range(address_space_to_flatview(&address_space_memory),
                            add_mapping, vc);
    return true;
}

static bool coroutine_fn view_finish(void *opaque, Error **errp)
{
    ViewCapture *vc = opaque;
    g_autoptr(GBytes) notes = g_bytes_new(vc->notes->data, vc->notes->len);

    cp_capture_put_blob(vc->cap, CP_REGISTERS_MAP, notes);
    return true;
}

static void view_end(void *opaque, bool committed)
{
    ViewCapture *vc = opaque;

    g_byte_array_unref(vc->notes);
    g_free(vc);
}

const CpCaptureOps cp_capture_view = {
    .prepare = view_prepare,
    .freeze = view_freeze,
    .finish = view_finish,
    .end = view_end,
};
