/*
 * The machine's description, and what rules a checkpoint out
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/devices.h"
#include "checkpoint/machine.h"
#include "checkpoint/x86.h"
#include "hw/boards.h"
#include "migration/misc.h"
#include "qapi/error.h"
#include "qapi/qapi-visit-checkpoint-machine.h"
#include "qapi/qobject-input-visitor.h"
#include "qapi/qobject-output-visitor.h"
#include "qemu/units.h"
#include "qobject/qjson.h"
#include "qobject/qobject.h"
#include "system/kvm.h"
#include "system/replay.h"
#include "system/runstate.h"

#define DESCRIPTION_MAX (16 * MiB)

bool cp_machine_migrating(void)
{
    return migration_is_running() || migration_in_incoming_postcopy() ||
           runstate_check(RUN_STATE_INMIGRATE) ||
           runstate_check(RUN_STATE_FINISH_MIGRATE) ||
           runstate_check(RUN_STATE_POSTMIGRATE);
}

bool cp_machine_ready(Error **errp)
{
    if (runstate_check(RUN_STATE_POSTMIGRATE)) {
        error_setg(errp, "The VM has migrated away; use cont to take it back");
        return false;
    }
    if (cp_machine_migrating()) {
        error_setg(errp, "A migration is in progress; wait for it to end, or "
                   "use migrate_cancel");
        return false;
    }
    if (replay_mode != REPLAY_MODE_NONE) {
        error_setg(errp, "Checkpoints do not work with record/replay; start "
                   "without -icount rr=");
        return false;
    }
    if (!first_cpu) {
        error_setg(errp, "A machine without a CPU cannot be checkpointed");
        return false;
    }
    return cp_devices_supported(errp);
}

static int count_cpus(void)
{
    CPUState *cpu;
    int count = 0;

    CPU_FOREACH(cpu) {
        count++;
    }
    return count;
}

void cp_machine_describe(CpMachine *machine)
{
    machine->type = g_strdup(MACHINE_GET_CLASS(current_machine)->name);
    machine->kvm = kvm_enabled();
    machine->ram_size = current_machine->ram_size;
    machine->cpus = count_cpus();
    machine->cpu = cp_cpu_describe();
}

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

bool cp_machine_check(const CpMachine *machine, Error **errp)
{
    uint64_t ram = machine->ram_size;

    if (strcmp(machine->type, MACHINE_GET_CLASS(current_machine)->name)) {
        error_setg(errp, "the checkpoint is of machine type %s; start with "
                   "-machine %s", machine->type, machine->type);
        return false;
    }
    if (ram != current_machine->ram_size) {
        bool whole = ram % MiB == 0;

        ram /= whole ? MiB : KiB;
        error_setg(errp, "the checkpoint has %" PRIu64 " %s of RAM; start with "
                   "-m %" PRIu64 "%s", ram, whole ? "MiB" : "KiB", ram,
                   whole ? "" : "K");
        return false;
    }
    if (machine->cpus != count_cpus()) {
        error_setg(errp, "the checkpoint has %" PRId64 " vCPU%s; start with "
                   "-smp %" PRId64, machine->cpus,
                   machine->cpus == 1 ? "" : "s", machine->cpus);
        return false;
    }
    return cp_cpu_check(machine, errp);
}
