/*
 * The machine's description as a checkpoint keeps it; also part of qemu-cp
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/machine.h"
#include "qapi/error.h"
#include "qapi/qapi-visit-checkpoint-machine.h"
#include "qapi/qobject-input-visitor.h"
#include "qapi/qobject-output-visitor.h"
#include "qemu/units.h"
#include "qobject/qjson.h"
#include "qobject/qobject.h"

#define DESCRIPTION_MAX (16 * MiB)

GBytes *cp_machine_encode(CpMachine *machine)
{
    QObject *obj;
    Visitor *v = qobject_output_visitor_new(&obj);
    GString *json;

    visit_type_CpMachine(v, NULL, &machine, &error_abort);
    visit_complete(v, &obj);
    visit_free(v);
    json = qobject_to_json(obj);
    qobject_unref(obj);
    return g_string_free_to_bytes(json);
}

CpMachine *cp_machine_read(CpStore *store, const CpManifest *manifest,
                           Error **errp)
{
    ERRP_GUARD();
    g_autoptr(GBytes) data = cp_store_read_blob(store, manifest, CP_MACHINE_MAP,
                                                DESCRIPTION_MAX, errp);
    g_autofree char *json = NULL;
    CpMachine *machine = NULL;
    QObject *obj;

    if (!data) {
        return NULL;
    }
    json = g_strndup(g_bytes_get_data(data, NULL), g_bytes_get_size(data));
    obj = qobject_from_json(json, errp);
    if (obj) {
        Visitor *v = qobject_input_visitor_new(obj);

        visit_type_CpMachine(v, NULL, &machine, errp);
        visit_free(v);
        qobject_unref(obj);
    }
    if (!machine) {
        error_prepend(errp, "its description of the machine is malformed: ");
    }
    return machine;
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
