/*
 * Writing an ELF core
 *
 *   ELF header, program headers, a section header if need be, notes, memory
 *
 * crash demands that order.  The class is ELF64 also for a 32-bit guest, since
 * Volatility takes no other.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/target/arch.h"
#include "elf.h"
#include "qemu/bswap.h"
#include "qemu/units.h"
#include "export.h"

#define NOTES_MAX (16 * MiB)
/*
 * crash finds memory by its physical address, and also needs what the page
 * tables do not map.  So with --paging the physical segments stay, and this bit
 * moves their virtual addresses to where gdb will never look.
 */
#define NO_VIRTUAL_ADDRESS (1ULL << 63)
/* More than gdb would open, and 128 MiB of our memory. */
#define SEGMENTS_MAX (1 << 22)

typedef struct Core {
    const CpArch *arch;
    CpMmu mmu; /* of the first vCPU */
    GByteArray *notes;
    GArray *segments;
} Core;

static void put(GByteArray *buf, int size, uint64_t value)
{
    uint64_t le = cpu_to_le64(value);

    g_byte_array_append(buf, (uint8_t *)&le, size);
}

static uint64_t phdr_count(const Core *core)
{
    return core->segments->len + 1;
}

/* A count too large for the ELF header goes into a section header. */
static bool has_section(const Core *core)
{
    return phdr_count(core) >= PN_XNUM;
}

static uint64_t section_offset(const Core *core)
{
    return sizeof(Elf64_Ehdr) + phdr_count(core) * sizeof(Elf64_Phdr);
}

static uint64_t notes_offset(const Core *core)
{
    return section_offset(core) + has_section(core) * sizeof(Elf64_Shdr);
}

static void put_elf_header(GByteArray *buf, const Core *core)
{
    uint8_t ident[EI_NIDENT] = {
        ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64, ELFDATA2LSB, EV_CURRENT,
    };

    g_byte_array_append(buf, ident, sizeof(ident));
    put(buf, 2, ET_CORE);
    put(buf, 2, core->mmu.mode & CP_MODE_64_BIT ? core->arch->elf_machine_64
                                                : core->arch->elf_machine_32);
    put(buf, 4, EV_CURRENT);
    put(buf, 8, 0); /* e_entry */
    put(buf, 8, sizeof(Elf64_Ehdr));
    put(buf, 8, has_section(core) ? section_offset(core) : 0);
    put(buf, 4, 0); /* e_flags */
    put(buf, 2, sizeof(Elf64_Ehdr));
    put(buf, 2, sizeof(Elf64_Phdr));
    put(buf, 2, MIN(phdr_count(core), PN_XNUM));
    put(buf, 2, sizeof(Elf64_Shdr));
    put(buf, 2, has_section(core)); /* e_shnum */
    put(buf, 2, SHN_UNDEF);
}

static void put_program_header(GByteArray *buf, int type,
                               const Segment *segment)
{
    put(buf, 4, type);
    put(buf, 4, type == PT_LOAD ? PF_R | PF_W | PF_X : 0);
    put(buf, 8, segment->offset);
    put(buf, 8, segment->virtual);
    put(buf, 8, segment->physical);
    put(buf, 8, segment->size);
    put(buf, 8, segment->size);
    put(buf, 8, 0); /* p_align, as in dump-guest-memory's cores */
}

static bool write_headers(const Core *core, OutFile *out, Error **errp)
{
    g_autoptr(GByteArray) buf = g_byte_array_new();
    Segment notes = { .offset = notes_offset(core), .size = core->notes->len };

    put_elf_header(buf, core);
    put_program_header(buf, PT_NOTE, &notes);
    FOR_EACH_ELEMENT(const Segment, s, core->segments) {
        put_program_header(buf, PT_LOAD, s);
    }
    if (has_section(core)) {
        Elf64_Shdr section = { .sh_info = cpu_to_le32(phdr_count(core)) };

        g_byte_array_append(buf, (uint8_t *)&section, sizeof(section));
    }
    g_byte_array_append(buf, core->notes->data, core->notes->len);
    return outfile_write(out, 0, buf->data, buf->len, errp);
}

/* Their offsets count from where the memory starts.  Returns its size. */
static uint64_t add_physical(GArray *segments, const CpMachine *machine)
{
    uint64_t end = 0;

    for (CpMappingList *l = machine->memory; l; l = l->next) {
        const CpMapping *m = l->value;

        /* Pages that line up with the file's can be holes. */
        end += (m->address - end) % CP_BLOCK_SIZE;
        segments_add(segments,
                     (Segment) { m->address, m->address, m->size, end });
        end += m->size;
    }
    return end;
}

typedef struct Walk {
    GArray *physical;
    const Guest *guest;
    uint64_t tables;
    GArray *virtual;
} Walk;

static void add_page(void *opaque, uint64_t virtual, uint64_t physical,
                     uint64_t size, bool user)
{
    Walk *walk = opaque;

    FOR_EACH_ELEMENT(const Segment, s, walk->physical) {
        uint64_t start = MAX(physical, s->physical);
        uint64_t end = MIN(physical + size, s->physical + s->size);

        if (start < end) {
            segments_add(walk->virtual, (Segment) {
                .virtual = virtual + start - physical,
                .physical = start,
                .size = end - start,
                .offset = s->offset + start - s->physical,
            });
        }
    }
}

static bool read_table(void *opaque, uint64_t address, void *table, size_t size,
                       Error **errp)
{
    Walk *walk = opaque;

    if (walk->virtual->len > SEGMENTS_MAX || ++walk->tables > SEGMENTS_MAX) {
        error_setg(errp, "The guest's page tables are too many for a core; "
                   "leave out --paging");
        return false;
    }
    return guest_read_memory(walk->guest, address, table, size, errp);
}

/* The physical segments stay first, where crash's linear search is short. */
static bool add_virtual(const Guest *guest, Core *core, Error **errp)
{
    GArray *segments = core->segments;
    g_autoptr(GArray) virtual = g_array_new(false, false, sizeof(Segment));
    Walk walk = { .physical = segments, .guest = guest, .virtual = virtual };

    if (!cp_paging_walk(core->arch, &core->mmu, read_table, add_page, &walk,
                        errp)) {
        return false;
    }
    FOR_EACH_ELEMENT(Segment, s, segments) {
        s->virtual |= NO_VIRTUAL_ADDRESS;
    }
    g_array_append_vals(segments, virtual->data, virtual->len);
    return true;
}

bool export_core(const Guest *guest, bool paging, OutFile *out, Error **errp)
{
    GBytes *registers = cp_store_read_blob(guest->store, guest->manifest,
                                           CP_REGISTERS_MAP, NOTES_MAX, errp);
    g_autoptr(GByteArray) notes = registers ? g_bytes_unref_to_array(registers)
                                            : NULL;
    g_autoptr(GArray) segments = g_array_new(false, false, sizeof(Segment));
    Core core = {
        .arch = notes ? cp_arch_of(guest->machine, errp) : NULL,
        .notes = notes,
        .segments = segments,
    };
    uint64_t size = add_physical(segments, guest->machine);
    unsigned physical_count = segments->len;
    uint64_t start;

    if (!core.arch ||
        !cp_arch_read_mmu(core.arch, guest->store, guest->manifest, &core.mmu,
                          errp) ||
        !add_vmcoreinfo(guest, notes, errp) ||
        (paging && cp_paging_on(core.arch, &core.mmu) &&
         !add_virtual(guest, &core, errp))) {
        return false;
    }
    start = ROUND_UP(notes_offset(&core) + notes->len, CP_BLOCK_SIZE);
    FOR_EACH_ELEMENT(Segment, s, segments) {
        s->offset += start;
    }
    if (!outfile_set_size(out, start + size, errp) ||
        !write_headers(&core, out, errp)) {
        return false;
    }
    g_array_set_size(segments, physical_count);
    return write_memory(guest, segments, out, errp);
}
