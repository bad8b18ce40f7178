/*
 * Writing a guest's memory to a file
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/cutils.h"
#include "export.h"
#include "output.h"

/* A mapping, and its place in the file. */
typedef struct Piece {
    const CpMapping *mapping;
    uint64_t offset;
} Piece;

typedef struct Dump {
    OutFile *out;
    GArray *pieces; /* of the RAM block that is being read */
    uint64_t size; /* of that block */
} Dump;

void segments_add(GArray *segments, Segment segment)
{
    Segment *last = segments->len
                    ? &g_array_index(segments, Segment, segments->len - 1)
                    : NULL;

    if (last && last->virtual + last->size == segment.virtual &&
        last->physical + last->size == segment.physical &&
        last->offset + last->size == segment.offset) {
        last->size += segment.size;
    } else {
        g_array_append_val(segments, segment);
    }
}

static bool put_page(void *opaque, uint64_t block, uint64_t count, CpRef ref,
                     const void *data, Error **errp)
{
    uint64_t at = block * CP_BLOCK_SIZE;
    Dump *dump = opaque;

    if (!data) {
        error_setg(errp, "The checkpoint's memory refers to a backing image");
        return false;
    }
    FOR_EACH_ELEMENT(const Piece, piece, dump->pieces) {
        const CpMapping *m = piece->mapping;
        uint64_t start = MAX(at, m->offset);
        uint64_t end = MIN(at + CP_BLOCK_SIZE, m->offset + m->size);

        if (start < end &&
            !outfile_write(dump->out, piece->offset + start - m->offset,
                           data + start - at, end - start, errp)) {
            return false;
        }
    }
    show_progress("Writing memory", at, dump->size);
    return true;
}

/* A RAM block is read once, however many addresses it is mapped at. */
static bool write_block(const Guest *guest, const char *block, GArray *segments,
                        OutFile *out, Error **errp)
{
    g_autoptr(GArray) pieces = g_array_new(false, false, sizeof(Piece));
    CpMapRoot root = ram_of(guest, block).root;
    CpMapRoot zeros = { root.size, CP_REF_ZERO };
    Dump dump = { out, pieces, root.size };

    for (CpMappingList *l = guest->machine->memory; l; l = l->next) {
        const CpMapping *m = l->value;

        FOR_EACH_ELEMENT(const Segment, s, segments) {
            Piece piece = { m, s->offset + m->address - s->physical };

            if (m->address - s->physical < s->size &&
                g_str_equal(m->block, block)) {
                g_array_append_val(pieces, piece);
            }
        }
    }
    return !pieces->len || cp_map_read_changes(guest->store, zeros, root,
                                               put_page, &dump, errp);
}

bool write_memory(const Guest *guest, GArray *segments, OutFile *out,
                  Error **errp)
{
    g_autoptr(GList) names = cp_manifest_names(guest->manifest);
    const char *block;

    for (GList *l = names; l; l = l->next) {
        if (strstart(l->data, CP_RAM_PREFIX, &block) &&
            !write_block(guest, block, segments, out, errp)) {
            return false;
        }
    }
    return true;
}

bool export_ram(const Guest *guest, OutFile *out, Error **errp)
{
    g_autoptr(GArray) segments = g_array_new(false, false, sizeof(Segment));
    Segment all = {};

    /* End with main memory: the firmware would make every file 4 GiB long. */
    for (CpMappingList *l = guest->machine->memory; l; l = l->next) {
        if (l->value->main) {
            all.size = l->value->address + l->value->size;
        }
    }
    segments_add(segments, all);
    return outfile_set_size(out, all.size, errp) &&
           write_memory(guest, segments, out, errp);
}
