/*
 * The machine's description as a checkpoint stores it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block-common.h"
#include "cp/checkpoint/store/maintenance.h"
#include "qapi/error.h"
#include "qapi/qapi-visit-checkpoint-machine.h"
#include "qapi/qobject-input-visitor.h"
#include "qemu/cutils.h"
#include "qobject/qjson.h"
#include "qobject/qobject.h"
#include "format.h"

Visitor *cp_description_open(CpStore *store, const CpManifest *manifest,
                             const char *name, Error **errp)
{
    ERRP_GUARD();
    g_autoptr(GBytes) data = cp_store_read_blob(store, manifest, name,
                                                CP_DESCRIPTION_MAX, errp);
    g_autofree char *json = NULL;
    QObject *obj;
    Visitor *v;

    if (!data) {
        return NULL;
    }
    json = g_strndup(g_bytes_get_data(data, NULL) ?: "",
                     g_bytes_get_size(data));
    obj = qobject_from_json(json, errp);
    if (!obj) {
        error_prepend(errp, "its description of the %s is malformed: ", name);
        return NULL;
    }
    v = qobject_input_visitor_new(obj);
    qobject_unref(obj);
    return v;
}

GBytes *cp_machine_encode(CpMachine *machine)
{
    Visitor *v = cp_description_new();

    visit_type_CpMachine(v, NULL, &machine, &error_abort);
    return cp_description_close(v);
}

CpMachine *cp_machine_read(CpStore *store, const CpManifest *manifest,
                           Error **errp)
{
    ERRP_GUARD();
    CpMachine *machine = NULL;
    Visitor *v;

    if (cp_is_group(manifest)) {
        error_setg(errp, "the checkpoint is of a group; choose a VM "
                   "with member=, or --member in qemu-cp");
        return NULL;
    }
    v = cp_description_open(store, manifest, CP_MACHINE_MAP, errp);
    if (v && !visit_type_CpMachine(v, NULL, &machine, errp)) {
        error_prepend(errp, "its description of the machine is malformed: ");
    }
    visit_free(v);
    return machine;
}

const CpDrive *cp_machine_drive(const CpMachine *machine, const char *name)
{
    for (CpDriveList *l = machine->drives; l; l = l->next) {
        if (g_str_equal(l->value->name, name)) {
            return l->value;
        }
    }
    return NULL;
}

const CpMapRoot *cp_drive_map(const CpManifest *manifest, const CpDrive *drive)
{
    g_autofree char *name = g_strconcat(CP_DISK_PREFIX, drive->name, NULL);

    return cp_manifest_map(manifest, name, NULL);
}

const CpBacking *cp_drive_backing(const CpManifest *manifest,
                                  const CpDrive *drive)
{
    return manifest->standalone ? NULL : drive->backing;
}

CpMapRoot cp_drive_contents(const CpManifest *manifest, const CpDrive *drive)
{
    const CpMapRoot *root = cp_drive_map(manifest, drive);
    const CpBacking *backing = cp_drive_backing(manifest, drive);

    if (root) {
        return *root;
    }
    return backing ? (CpMapRoot) { backing->size, CP_REF_BACKING }
                   : (CpMapRoot) {};
}

bool cp_drive_fits(const CpManifest *manifest, const CpDrive *drive)
{
    const CpMapRoot *root = cp_drive_map(manifest, drive);
    const CpBacking *backing = drive->backing;

    if (backing && (backing->size < 0 || backing->size > CP_MAP_SIZE_MAX)) {
        return false;
    }
    if (!root) {
        return !drive->writable && !(backing && manifest->standalone);
    }
    return root->size <= CP_DISK_LIMIT && root->size % BDRV_SECTOR_SIZE == 0;
}

const CpDrive *cp_find_drive(const CpManifest *manifest,
                             const CpMachine *machine, const char *name,
                             Error **errp)
{
    g_autoptr(GString) names = g_string_new(NULL);
    const CpDrive *found = NULL;
    int count = 0;

    for (CpDriveList *l = machine->drives; l; l = l->next) {
        const CpDrive *drive = l->value;
        bool empty = !drive->backing && !cp_drive_map(manifest, drive);

        if (empty && !g_strcmp0(drive->name, name)) {
            error_setg(errp, "Drive '%s' is empty in checkpoint %" PRId64, name,
                       manifest->id);
            return NULL;
        }
        if (!empty && (!name || g_str_equal(drive->name, name))) {
            found = drive;
            count++;
        }
        if (name || !empty) {
            g_string_append_printf(names, "%s'%s'", names->len ? ", " : "",
                                   drive->name);
        }
    }
    if (count > 1) {
        error_setg(errp, "Checkpoint %" PRId64 " has the drives %s; choose one "
                   "with drive=", manifest->id, names->str);
    } else if (!count && name) {
        error_setg(errp, "Checkpoint %" PRId64 " has no drive '%s'; it has %s",
                   manifest->id, name, names->len ? names->str : "none");
    } else if (!count) {
        error_setg(errp, "Checkpoint %" PRId64 " has no disk", manifest->id);
    }
    return count == 1 ? found : NULL;
}

bool cp_shows_crash(CpStore *store, const CpManifest *manifest)
{
    g_autoptr(CpMachine) machine = g_strcmp0(manifest->label, CP_CRASH_LABEL)
        ? NULL : cp_machine_read(store, manifest, NULL);

    return machine && machine->crash;
}

/* A crashed guest is there to be looked at, and not to be resumed unasked. */
CpManifest *cp_find_newest(CpStore *store, Error **errp)
{
    CpManifest *manifest = cp_store_find(store, NULL, errp);
    g_autoptr(GArray) list = manifest && cp_shows_crash(store, manifest)
                             ? cp_store_list(store, NULL) : NULL;

    for (int i = list ? list->len - 1 : -1; i >= 0; i--) {
        g_autoptr(CpManifest) older =
            cp_store_get(store, g_array_index(list, CpListed, i).id, NULL);

        if (older && !cp_shows_crash(store, older)) {
            cp_manifest_unref(manifest);
            return g_steal_pointer(&older);
        }
    }
    return manifest;
}

bool cp_parse_id(const char *text, int64_t *id)
{
    if (!*text || text[strspn(text, G_CSET_DIGITS)]) {
        return false;
    }
    qemu_strtoi64(text, NULL, 10, id);
    return true;
}

CpManifest *cp_find_named(CpStore *store, const char *name, Error **errp)
{
    int64_t id;

    if (!cp_parse_id(name, &id)) {
        return cp_store_find(store, name, errp);
    }
    if (id >= CP_ID_LIMIT) {
        error_setg(errp, "Store '%s' has no checkpoint %s",
                   cp_store_path(store), name);
        return NULL;
    }
    return cp_store_get(store, id, errp);
}
