/*
 * qemu-cp diff
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/cutils.h"
#include "guest.h"
#include "output.h"
#include "qemu-cp.h"

typedef enum Space {
    SPACE_RAM,
    SPACE_UNMAPPED,
    SPACE_DISK,
    SPACE_COUNT,
} Space;

static const struct {
    const char *title;
    const char *key;
} spaces[] = {
    [SPACE_RAM] = { "ram", "ram" },
    [SPACE_UNMAPPED] = { "unmapped", "unmapped" },
    [SPACE_DISK] = { "disk", "disks" },
};

typedef struct Change {
    const char *name; /* of the RAM block or the drive */
    uint64_t offset; /* in that */
    uint64_t length;
    uint64_t address; /* in SPACE_RAM */
} Change;

typedef struct Diff {
    Guest a, b;
    GArray *changes[SPACE_COUNT];
    uint64_t bytes[SPACE_COUNT];
} Diff;

static void diff_clear(Diff *diff)
{
    guest_clear(&diff->a);
    guest_clear(&diff->b);
    for (Space space = 0; space < SPACE_COUNT; space++) {
        g_clear_pointer(&diff->changes[space], g_array_unref);
    }
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Diff, diff_clear)

static void add_change(Diff *diff, Space space, Change change)
{
    g_array_append_val(diff->changes[space], change);
    diff->bytes[space] += change.length;
}

/* A range of a RAM block may have no guest-physical address, or several. */
static void add_memory(Diff *diff, const Guest *guest, const char *block,
                       const Extent *extent)
{
    uint64_t end = extent->offset + extent->length;

    for (uint64_t at = extent->offset, next; at < end; at = next) {
        bool mapped = false;

        next = end;
        for (CpMappingList *l = guest->machine->memory; l; l = l->next) {
            const CpMapping *m = l->value;

            if (g_str_equal(m->block, block) && at < m->offset + m->size) {
                next = MIN(next, at < m->offset ? m->offset
                                                : m->offset + m->size);
            }
        }
        for (CpMappingList *l = guest->machine->memory; l; l = l->next) {
            const CpMapping *m = l->value;

            if (g_str_equal(m->block, block) && at - m->offset < m->size) {
                add_change(diff, SPACE_RAM, (Change) {
                    block, at, next - at, m->address + at - m->offset,
                });
                mapped = true;
            }
        }
        if (!mapped) {
            add_change(diff, SPACE_UNMAPPED, (Change) { block, at, next - at });
        }
    }
}

/* Compare a RAM block or a drive, in the pass for B if B has it, else for A. */
static bool compare_one(Diff *diff, const Guest *guest, bool is_ram,
                        const char *name, Error **errp)
{
    Disk a = is_ram ? ram_of(&diff->a, name) : disk_of(&diff->a, name);
    Disk b = is_ram ? ram_of(&diff->b, name) : disk_of(&diff->b, name);
    g_autoptr(GArray) extents = NULL;

    if ((!a.root.size && !b.root.size) ||
        guest != (b.root.size ? &diff->b : &diff->a)) {
        return true;
    }
    extents = compare_disks(&a, &b, errp);
    for (unsigned i = 0; extents && i < extents->len; i++) {
        const Extent *e = &g_array_index(extents, Extent, i);

        if (is_ram) {
            add_memory(diff, guest, name, e);
        } else {
            add_change(diff, SPACE_DISK,
                       (Change) { name, e->offset, e->length });
        }
    }
    return extents;
}

static bool compare_memory(Diff *diff, const Guest *guest, Error **errp)
{
    g_autoptr(GList) names = cp_manifest_names(guest->manifest);
    const char *block;

    for (GList *l = names; l; l = l->next) {
        if (strstart(l->data, CP_RAM_PREFIX, &block) &&
            !compare_one(diff, guest, true, block, errp)) {
            return false;
        }
    }
    return true;
}

static bool compare_drives(Diff *diff, const Guest *guest, Error **errp)
{
    for (CpDriveList *l = guest->machine->drives; l; l = l->next) {
        if (!compare_one(diff, guest, false, l->value->name, errp)) {
            return false;
        }
    }
    return true;
}

static int by_address(const void *a, const void *b)
{
    const Change *x = a, *y = b;

    return (x->address > y->address) - (x->address < y->address);
}

static void write_json(JSONWriter *json, const Diff *diff)
{
    json_writer_start_object(json, NULL);
    json_writer_int64(json, "from", diff->a.manifest->id);
    json_writer_int64(json, "to", diff->b.manifest->id);
    for (Space space = 0; space < SPACE_COUNT; space++) {
        json_writer_start_array(json, spaces[space].key);
        FOR_EACH_ELEMENT(const Change, c, diff->changes[space]) {
            json_writer_start_object(json, NULL);
            if (space == SPACE_RAM) {
                json_writer_uint64(json, "address", c->address);
            }
            json_writer_str(json, "name", c->name);
            json_writer_uint64(json, "offset", c->offset);
            json_writer_uint64(json, "length", c->length);
            json_writer_end_object(json);
        }
        json_writer_end_array(json);
    }
    json_writer_end_object(json);
}

static void print_diff(const Diff *diff)
{
    uint64_t in_ram = diff->bytes[SPACE_RAM] + diff->bytes[SPACE_UNMAPPED];
    g_autofree char *ram = format_size(in_ram);
    g_autofree char *disk = format_size(diff->bytes[SPACE_DISK]);
    g_autoptr(Table) table = table_new("llrrr");

    if (!in_ram && !diff->bytes[SPACE_DISK]) {
        say("Their RAM and disks are the same");
        return;
    }
    table_add_list(table, "WHERE,NAME,FIRST,LAST,SIZE");
    for (Space space = 0; space < SPACE_COUNT; space++) {
        FOR_EACH_ELEMENT(const Change, c, diff->changes[space]) {
            uint64_t first = space == SPACE_RAM ? c->address : c->offset;

            table_add(table, "%s", spaces[space].title);
            table_add(table, "%s", c->name);
            table_add(table, "0x%" PRIx64, first);
            table_add(table, "0x%" PRIx64, first + c->length - 1);
            table_take(table, format_size(c->length));
        }
    }
    table_print(table);
    say("They differ in %s of RAM and %s of disk", ram, disk);
}

bool cmd_diff(Call *call, Error **errp)
{
    g_autoptr(CpManifest) a = select_one(call, call->args[0], errp);
    g_autoptr(CpManifest) b = a ? select_one(call, call->args[1], errp)
                                : NULL;
    g_auto(Diff) diff = { .a = { call->store, a }, .b = { call->store, b } };

    for (Space space = 0; space < SPACE_COUNT; space++) {
        diff.changes[space] = g_array_new(false, false, sizeof(Change));
    }
    if (!b || !guest_describe(&diff.a, errp) ||
        !guest_describe(&diff.b, errp) ||
        !compare_memory(&diff, &diff.b, errp) ||
        !compare_memory(&diff, &diff.a, errp) ||
        !compare_drives(&diff, &diff.b, errp) ||
        !compare_drives(&diff, &diff.a, errp)) {
        return false;
    }
    g_array_sort(diff.changes[SPACE_RAM], by_address);
    if (call->json) {
        write_json(call->json, &diff);
    } else {
        print_diff(&diff);
    }
    return true;
}
