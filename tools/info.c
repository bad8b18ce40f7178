/*
 * qemu-cp info
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/target/arch.h"
#include "cp/checkpoint/format/backing.h"
#include "qemu/timer.h"
#include "output.h"
#include "qemu-cp.h"

/* Of one checkpoint, or added up over all. */
typedef struct Sizes {
    uint64_t full; /* as plain dumps of RAM, disks and devices */
    CpCounts counts;
    uint64_t stored;
} Sizes;

typedef struct Info {
    GArray *list;
    unsigned damaged;
    int64_t disk_bytes; /* negative if it cannot be known */
    Sizes sizes;
    CpManifest *manifest; /* the one asked for, else the newest, or NULL */
    CpMachine *machine; /* @manifest comes with either this or @group */
    CpGroup *group;
} Info;

static void info_clear(Info *info)
{
    g_clear_pointer(&info->list, g_array_unref);
    cp_manifest_unref(info->manifest);
    qapi_free_CpMachine(info->machine);
    qapi_free_CpGroup(info->group);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Info, info_clear)

static void add_sizes(Sizes *sizes, const CpManifest *manifest)
{
    GHashTableIter iter;
    void *entry;

    g_hash_table_iter_init(&iter, manifest->maps);
    while (g_hash_table_iter_next(&iter, NULL, &entry)) {
        sizes->full += ((CpMapEntry *)entry)->root.size;
    }
    add_counts(&sizes->counts, manifest, "");
    sizes->stored += manifest->stored_bytes;
}

static uint64_t new_bytes(const Sizes *sizes)
{
    return (sizes->counts.deltas + sizes->counts.whole) * CP_BLOCK_SIZE;
}

static uint64_t changed_bytes(const Sizes *sizes)
{
    return (sizes->counts.zeros + sizes->counts.duplicates) * CP_BLOCK_SIZE +
           new_bytes(sizes);
}

static uint64_t compression_saved(const Sizes *sizes)
{
    return new_bytes(sizes) - MIN(new_bytes(sizes), sizes->stored);
}

static bool describe(CpStore *store, const CpManifest *manifest, Info *info,
                     Error **errp)
{
    if (cp_is_group(manifest)) {
        info->group = cp_group_read(store, manifest, errp);
    } else {
        info->machine = cp_machine_read(store, manifest, errp);
    }
    return info->group || info->machine;
}

static void gather_store(CpStore *store, Info *info)
{
    const CpListed *all = (CpListed *)info->list->data;

    for (unsigned i = info->list->len; i-- > 0;) {
        g_autoptr(Error) err = NULL;
        g_autoptr(CpManifest) manifest =
            cp_store_get_unless_pruned(store, &all[i], &err);

        if (manifest) {
            add_sizes(&info->sizes, manifest);
        }
        if (manifest && !info->manifest &&
            describe(store, manifest, info, &err)) {
            info->manifest = g_steal_pointer(&manifest);
        }
        info->damaged += !!err;
        show_progress("Reading", info->list->len - i, info->list->len);
    }
    info->disk_bytes = cp_store_disk_usage(store, NULL);
}

static bool gather(Call *call, Info *info, Error **errp)
{
    if (call->args[0]) {
        info->manifest = select_one(call, call->args[0], errp);
        if (!info->manifest ||
            !describe(call->store, info->manifest, info, errp)) {
            return false;
        }
        add_sizes(&info->sizes, info->manifest);
    }
    info->list = cp_store_list(call->store, errp);
    if (info->list && !call->args[0]) {
        gather_store(call->store, info);
    }
    return info->list;
}

/* Only the list knows its ancestor, and whether its label has moved on. */
static CpListed listed_of(const Info *info)
{
    const CpListed *listed = cp_listed_find(info->list, info->manifest->id);

    return listed ? *listed : (CpListed) { .ancestor = CP_NO_ID };
}

static uint64_t drive_size(const Info *info, const CpDrive *drive)
{
    const CpMapRoot *root = cp_drive_map(info->manifest, drive);

    if (root) {
        return root->size;
    }
    return drive->backing ? drive->backing->size : 0;
}

static void json_drive(JSONWriter *json, const Info *info, const CpDrive *drive)
{
    const CpBacking *backing = cp_drive_backing(info->manifest, drive);

    json_writer_start_object(json, NULL);
    json_writer_str(json, "name", drive->name);
    json_writer_bool(json, "writable", drive->writable);
    json_writer_uint64(json, "size", drive_size(info, drive));
    if (backing) {
        json_writer_start_object(json, "backing");
        json_writer_str(json, "name", backing->name);
        if (backing->path) {
            json_writer_str(json, "path", backing->path);
        }
        json_writer_str(json, "format", backing->format);
        json_writer_int64(json, "size", backing->size);
        json_writer_str(json, "digest", backing->digest);
        json_writer_bool(json, "own", cp_backing_is_own(backing));
        json_writer_end_object(json);
    }
    json_writer_end_object(json);
}

static void json_hardware(JSONWriter *json, const CpComponentList *list)
{
    json_writer_start_array(json, "hardware");
    for (; list; list = list->next) {
        json_writer_start_object(json, NULL);
        json_writer_str(json, "kind", CpComponentKind_str(list->value->kind));
        json_writer_start_array(json, "properties");
        for (struct strList *l = list->value->properties; l; l = l->next) {
            json_writer_str(json, NULL, l->value);
        }
        json_writer_end_array(json);
        json_writer_end_object(json);
    }
    json_writer_end_array(json);
}

static void json_machine(JSONWriter *json, const Info *info)
{
    const CpMachine *machine = info->machine;

    json_writer_start_object(json, "machine");
    json_writer_str(json, "arch", cp_arch_name(machine));
    json_writer_str(json, "type", machine->type);
    json_writer_str(json, "accel", machine->kvm ? "kvm" : "tcg");
    json_writer_str(json, "cpu", machine->cpu->model);
    json_writer_int64(json, "cpus", machine->cpus);
    json_writer_uint64(json, "ram-size", machine->ram_size);
    json_writer_bool(json, "powered-off", machine->powered_off);
    json_writer_start_array(json, "drives");
    for (CpDriveList *l = machine->drives; l; l = l->next) {
        json_drive(json, info, l->value);
    }
    json_writer_end_array(json);
    json_hardware(json, machine->hardware);
    json_writer_end_object(json);
}

static void write_json(Call *call, const Info *info)
{
    const Sizes *sizes = &info->sizes;
    JSONWriter *json = call->json;
    int writer = cp_store_has_writer(call->store);

    json_writer_start_object(json, NULL);
    if (writer >= 0) {
        json_writer_bool(json, "being-written", writer);
    }
    if (call->args[0]) {
        CpListed listed = listed_of(info);

        cp_json_checkpoint(json, call->store, info->manifest, &listed);
    } else {
        json_writer_uint64(json, "checkpoints", info->list->len);
        json_writer_uint64(json, "damaged", info->damaged);
        if (info->disk_bytes >= 0) {
            json_writer_int64(json, "disk-bytes", info->disk_bytes);
        }
        json_writer_uint64(json, "stored-bytes", sizes->stored);
    }
    json_writer_uint64(json, "full-bytes", sizes->full);
    json_writer_uint64(json, "changed-bytes", changed_bytes(sizes));
    json_writer_uint64(json, "zero-bytes", sizes->counts.zeros * CP_BLOCK_SIZE);
    json_writer_uint64(json, "duplicate-bytes",
                       sizes->counts.duplicates * CP_BLOCK_SIZE);
    json_writer_uint64(json, "compression-saved-bytes",
                       compression_saved(sizes));
    if (info->machine) {
        json_machine(json, info);
    }
    json_writer_end_object(json);
}

static void add_fact(Table *table, const char *title, char *text)
{
    table_add(table, "%s", title);
    table_take(table, text);
}

static void add_checkpoint(Table *table, const Info *info)
{
    const CpManifest *manifest = info->manifest;

    add_fact(table, "Checkpoint", g_strdup_printf("%" PRId64, manifest->id));
    if (manifest->label) {
        add_fact(table, listed_of(info).labelled ? "Label" : "Former label",
                 g_strdup(manifest->label));
    }
    if (manifest->parent != CP_NO_ID) {
        add_fact(table, "Parent",
                 g_strdup_printf("%" PRId64, manifest->parent));
    }
    add_fact(table, "Time", format_local_time(manifest->time_us));
    add_fact(table, "Guest time", g_strdup_printf("%.3f s",
             (double)manifest->guest_ns / NANOSECONDS_PER_SECOND));
    add_fact(table, "Pause",
             g_strdup_printf("%.2f ms", manifest->pause_us / 1000.0));
}

static void add_store(Table *table, const Info *info)
{
    add_fact(table, "Checkpoints", g_strdup_printf("%u", info->list->len));
    if (info->damaged) {
        add_fact(table, "Damaged", g_strdup_printf("%u or more; see qemu-cp "
                                                   "verify", info->damaged));
    }
    if (info->manifest) {
        g_autofree char *time = format_local_time(info->manifest->time_us);

        add_fact(table, "Newest", g_strdup_printf("%" PRId64 ", at %s",
                                                  info->manifest->id, time));
    }
    if (info->disk_bytes >= 0) {
        add_fact(table, "On disk", format_size(info->disk_bytes));
    }
}

static char *format_drive(const Info *info, const CpDrive *drive)
{
    const CpBacking *backing = cp_drive_backing(info->manifest, drive);
    g_autofree char *size = format_size(drive_size(info, drive));

    if (!backing && !cp_drive_map(info->manifest, drive)) {
        return g_strdup_printf("%s: empty", drive->name);
    }
    return g_strdup_printf("%s: %s, %s%s%s", drive->name, size,
                           drive->writable ? "" : "read-only, ",
                           backing ? "needs " : "all in the store",
                           backing ? backing->path ?: backing->name : "");
}

static void add_machine(Table *table, const Info *info)
{
    const CpMachine *machine = info->machine;

    add_fact(table, "Architecture", g_strdup(cp_arch_name(machine)));
    add_fact(table, "Machine", g_strdup_printf("%s, under %s", machine->type,
                                               machine->kvm ? "KVM" : "TCG"));
    add_fact(table, "CPUs", g_strdup_printf("%" PRId64 " of model %s",
                                            machine->cpus,
                                            machine->cpu->model));
    add_fact(table, "RAM", format_size(machine->ram_size));
    if (machine->crash) {
        add_fact(table, "Crash", g_strdup(machine->crash));
    } else if (machine->powered_off) {
        add_fact(table, "State", g_strdup("powered off"));
    }
    for (CpDriveList *l = machine->drives; l; l = l->next) {
        add_fact(table, "Drive", format_drive(info, l->value));
    }
}

static void print_sizes(const Sizes *sizes)
{
    g_autoptr(Table) table = table_new("lr");

    add_fact(table, "In full", format_size(sizes->full));
    add_fact(table, "Changed", format_size(changed_bytes(sizes)));
    add_fact(table, "  saved as zeros",
             format_size(sizes->counts.zeros * CP_BLOCK_SIZE));
    add_fact(table, "  saved by deduplication",
             format_size(sizes->counts.duplicates * CP_BLOCK_SIZE));
    add_fact(table, "  saved by compression",
             format_size(compression_saved(sizes)));
    add_fact(table, "Stored", format_size(sizes->stored));
    putchar('\n');
    table_print(table);
}

static void print_info(Call *call, const Info *info)
{
    g_autoptr(Table) table = table_new("ll");

    add_fact(table, "Store", g_strdup(cp_store_path(call->store)));
    if (call->args[0]) {
        add_checkpoint(table, info);
    } else {
        add_store(table, info);
    }
    if (info->machine) {
        add_machine(table, info);
    }
    for (CpMemberList *l = info->group ? info->group->members : NULL; l;
         l = l->next) {
        add_fact(table, "Member", g_strdup(l->value->name));
    }
    table_print(table);
    print_sizes(&info->sizes);
}

bool cmd_info(Call *call, Error **errp)
{
    g_auto(Info) info = {};

    if (!gather(call, &info, errp)) {
        return false;
    }
    if (call->json) {
        write_json(call, &info);
    } else {
        print_info(call, &info);
    }
    return true;
}
