/*
 * Writing an ELF core
 *
 *   ELF header, program headers, notes, memory
 *
 * Virtual addresses come from the page tables in that memory, so their program
 * headers go after it instead.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "elf.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/units.h"
#include "export.h"

#define NOTES_MAX (16 * MiB)
/* Where a note named "QEMU" has CR0 to CR4, from the start of its data. */
#define QEMU_NOTE_CR(n) (392 + 8 * (n))

typedef struct Core {
    bool long_mode;
    bool wide; /* ELF64 */
    GBytes *notes;
    uint64_t notes_offset;
    uint64_t headers_offset; /* of the program headers */
    GArray *segments;
} Core;

static void put(GByteArray *buf, int size, uint64_t value)
{
    uint64_t le = cpu_to_le64(value);

    g_byte_array_append(buf, (uint8_t *)&le, size);
}

static int word_size(const Core *core)
{
    return core->wide ? 8 : 4;
}

static int phdr_size(const Core *core)
{
    return core->wide ? sizeof(Elf64_Phdr) : sizeof(Elf32_Phdr);
}

static uint64_t phdr_count(const Core *core)
{
    return core->segments->len + 1;
}

static void put_elf_header(GByteArray *buf, const Core *core)
{
    uint8_t ident[EI_NIDENT] = {
        ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3,
        core->wide ? ELFCLASS64 : ELFCLASS32, ELFDATA2LSB, EV_CURRENT,
    };
    bool many = phdr_count(core) >= PN_XNUM;

    g_byte_array_append(buf, ident, sizeof(ident));
    put(buf, 2, ET_CORE);
    put(buf, 2, core->long_mode ? EM_X86_64 : EM_386);
    put(buf, 4, EV_CURRENT);
    put(buf, word_size(core), 0); /* e_entry */
    put(buf, word_size(core), core->headers_offset);
    put(buf, word_size(core),
        many ? core->headers_offset + phdr_count(core) * phdr_size(core) : 0);
    put(buf, 4, 0); /* e_flags */
    put(buf, 2, core->wide ? sizeof(Elf64_Ehdr) : sizeof(Elf32_Ehdr));
    put(buf, 2, phdr_size(core));
    put(buf, 2, MIN(phdr_count(core), PN_XNUM));
    put(buf, 2, core->wide ? sizeof(Elf64_Shdr) : sizeof(Elf32_Shdr));
    put(buf, 2, many); /* e_shnum */
    put(buf, 2, SHN_UNDEF);
}

static void put_program_header(GByteArray *buf, const Core *core, int type,
                               const Segment *segment)
{
    int flags = type == PT_LOAD ? PF_R | PF_W | PF_X : 0;

    put(buf, 4, type);
    put(buf, core->wide ? 4 : 0, flags);
    put(buf, word_size(core), segment->offset);
    put(buf, word_size(core), segment->virtual);
    put(buf, word_size(core), segment->physical);
    put(buf, word_size(core), segment->size);
    put(buf, word_size(core), segment->size);
    put(buf, core->wide ? 0 : 4, flags);
    put(buf, word_size(core), 0); /* p_align, as in dump-guest-memory's cores */
}

static void put_program_headers(GByteArray *buf, const Core *core)
{
    Segment notes = {
        .offset = core->notes_offset,
        .size = g_bytes_get_size(core->notes),
    };

    put_program_header(buf, core, PT_NOTE, &notes);
    for (unsigned i = 0; i < core->segments->len; i++) {
        put_program_header(buf, core, PT_LOAD,
                           &g_array_index(core->segments, Segment, i));
    }

    /* A count too large for the ELF header goes into a section header. */
    if (phdr_count(core) >= PN_XNUM && core->wide) {
        Elf64_Shdr section = { .sh_info = cpu_to_le32(phdr_count(core)) };

        g_byte_array_append(buf, (uint8_t *)&section, sizeof(section));
    } else if (phdr_count(core) >= PN_XNUM) {
        Elf32_Shdr section = { .sh_info = cpu_to_le32(phdr_count(core)) };

        g_byte_array_append(buf, (uint8_t *)&section, sizeof(section));
    }
}

static bool write_headers(const Core *core, OutFile *out, Error **errp)
{
    g_autoptr(GByteArray) header = g_byte_array_new();
    g_autoptr(GByteArray) table = g_byte_array_new();

    put_elf_header(header, core);
    put_program_headers(table, core);
    return outfile_write(out, 0, header->data, header->len, errp) &&
           outfile_write(out, core->headers_offset, table->data, table->len,
                         errp) &&
           outfile_write(out, core->notes_offset,
                         g_bytes_get_data(core->notes, NULL),
                         g_bytes_get_size(core->notes), errp);
}

/* Give all a place in the file, and return its size. */
static uint64_t lay_out(Core *core, const CpMachine *machine)
{
    uint64_t room = sizeof(Elf64_Ehdr) + sizeof(Elf64_Shdr) +
                    sizeof(Elf64_Phdr) *
                    (QAPI_LIST_LENGTH(machine->memory) + 1);
    uint64_t end = room + g_bytes_get_size(core->notes);
    uint64_t top = 0;

    core->notes_offset = room;
    for (CpMappingList *l = machine->memory; l; l = l->next) {
        const CpMapping *m = l->value;

        /* Pages that line up with the file's can be holes. */
        end += (m->address - end) % CP_BLOCK_SIZE;
        segments_add(core->segments,
                     (Segment) { m->address, m->address, m->size, end });
        end += m->size;
        top = m->address + m->size;
    }
    /* gdb finds i386 registers only in ELF32.  Leave room for more headers. */
    core->wide = core->long_mode || top > 4 * GiB || end > 4 * GiB - 64 * MiB;
    core->headers_offset = core->wide ? sizeof(Elf64_Ehdr) : sizeof(Elf32_Ehdr);
    return end;
}

/* Those of the first vCPU. */
static bool find_registers(const Core *core, CpPaging *regs,
                           Error **errp)
{
    size_t size;
    const uint8_t *notes = g_bytes_get_data(core->notes, &size);

    for (uint64_t at = 0; at + sizeof(Elf64_Nhdr) <= size;) {
        const Elf64_Nhdr *head = (const void *)(notes + at);
        uint64_t name = at + sizeof(*head);
        uint64_t data = ROUND_UP(name + le32_to_cpu(head->n_namesz), 4);

        at = ROUND_UP(data + le32_to_cpu(head->n_descsz), 4);
        if (at <= size && at - data >= QEMU_NOTE_CR(5) &&
            !memcmp(notes + name, "QEMU", sizeof("QEMU"))) {
            *regs = (CpPaging) {
                .long_mode = core->long_mode,
                .cr0 = ldq_le_p(notes + data + QEMU_NOTE_CR(0)),
                .cr3 = ldq_le_p(notes + data + QEMU_NOTE_CR(3)),
                .cr4 = ldq_le_p(notes + data + QEMU_NOTE_CR(4)),
            };
            return true;
        }
    }
    error_setg(errp, "The checkpoint's registers are malformed");
    return false;
}

bool export_core(const Guest *guest, bool paging, OutFile *out, Error **errp)
{
    g_autoptr(GBytes) notes = cp_store_read_blob(guest->store, guest->manifest,
                                                 CP_REGISTERS_MAP, NOTES_MAX,
                                                 errp);
    g_autoptr(GArray) physical = g_array_new(false, false, sizeof(Segment));
    g_autoptr(GArray) virtual = NULL;
    Core core = {
        .long_mode = guest->machine->long_mode,
        .notes = notes,
        .segments = physical,
    };
    CpPaging regs;
    uint64_t size;

    if (!notes || !find_registers(&core, &regs, errp)) {
        return false;
    }
    size = lay_out(&core, guest->machine);
    if (!outfile_set_size(out, size, errp) ||
        !write_memory(guest, physical, out, errp)) {
        return false;
    }
    if (paging) {
        core.segments = virtual = walk_page_tables(&regs, physical, out, errp);
        core.headers_offset = ROUND_UP(size, CP_BLOCK_SIZE);
    }
    return core.segments && write_headers(&core, out, errp);
}
