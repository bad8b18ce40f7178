/*
 * The guest's VMCOREINFO, which tells crash where its kernel is
 *
 * The guest gives -device vmcoreinfo the address of an ELF note.  So the note
 * is in the checkpoint's memory, and the address in its device state.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "elf.h"
#include "qemu/bswap.h"
#include "qemu/units.h"
#include "standard-headers/linux/qemu_fw_cfg.h"
#include "export.h"
#include "output.h"

#define DEVICES_MAX (1 * GiB)
#define NOTE_MAX (1 * MiB)

/* The device's section, which is big-endian as in any migration stream. */
typedef struct QEMU_PACKED Section {
    uint8_t given;
    uint16_t host_format;
    uint16_t guest_format;
    uint32_t size;
    uint64_t address;
} Section;

/* @section stays as it is if the machine has no such device. */
static bool read_section(const Guest *guest, Section *section, Error **errp)
{
    CpSectionList *l = guest->machine->sections;
    g_autoptr(GBytes) devices = NULL;
    uint64_t at = 0;

    for (; l && !g_str_equal(l->value->name, "vmcoreinfo"); l = l->next) {
        at += l->value->size;
    }
    if (!l) {
        return true;
    }
    devices = cp_store_read_blob(guest->store, guest->manifest, CP_DEVICES_MAP,
                                 DEVICES_MAX, errp);
    if (!devices) {
        return false;
    }
    if (l->value->size < sizeof(*section) ||
        at + l->value->size > g_bytes_get_size(devices)) {
        error_setg(errp, "The checkpoint's device state is malformed");
        return false;
    }
    memcpy(section, g_bytes_get_data(devices, NULL) + at, sizeof(*section));
    return true;
}

bool add_vmcoreinfo(const Guest *guest, GByteArray *notes, Error **errp)
{
    g_autofree Elf64_Nhdr *note = NULL;
    Section section = {};
    uint64_t room, size;

    if (!read_section(guest, &section, errp)) {
        return false;
    }
    if (!section.given) {
        return true;
    }
    room = MIN(be32_to_cpu(section.size), NOTE_MAX);
    note = g_malloc0(MAX(room, sizeof(*note)));
    if (!guest_read_memory(guest, be64_to_cpu(section.address), note, room,
                           errp)) {
        return false;
    }
    size = sizeof(*note) + ROUND_UP((uint64_t)le32_to_cpu(note->n_namesz), 4) +
           ROUND_UP((uint64_t)le32_to_cpu(note->n_descsz), 4);
    /* A guest that has overwritten it is all the more worth a core. */
    if (be16_to_cpu(section.guest_format) != FW_CFG_VMCOREINFO_FORMAT_ELF ||
        !note->n_namesz || size > room) {
        complain("The guest's VMCOREINFO is malformed, and is left out");
    } else {
        g_byte_array_append(notes, (uint8_t *)note, size);
    }
    return true;
}
