/*
 * Describing the machine, and what rules a checkpoint out
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "checkpoint/sim.h"
#include "cp/checkpoint/engine/vm.h"
#include "cp/checkpoint/format/format.h"
#include "cp/checkpoint/replay/replay.h"
#include "cp/migration/devices.h"
#include "cp/target/target.h"
#include "hw/boards.h"
#include "migration/misc.h"
#include "qapi/error.h"
#include "qemu/units.h"
#include "system/kvm.h"
#include "system/replay.h"
#include "system/runstate.h"

static bool guest_shut_down;

static void note_shutdown(Notifier *notifier, void *cause)
{
    guest_shut_down = shutdown_caused_by_guest(*(ShutdownCause *)cause);
}

void cp_machine_init(void)
{
    static Notifier shutdown = { .notify = note_shutdown };

    qemu_register_shutdown_notifier(&shutdown);
    cp_clock_init();
    cp_cpu_init();
    cp_pending_init();
    cp_hardware_init();
}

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
    if (replay_mode != REPLAY_MODE_NONE && !cp_replay_on) {
        error_setg(errp, "A record/replay log in a file cannot follow "
                   "checkpoints; leave out rrfile= to keep it in them");
        return false;
    }
    if (cp_sim_running()) {
        error_setg(errp, "run-to-cp is in progress; wait for CP_REACHED");
        return false;
    }
    if (!first_cpu) {
        error_setg(errp, "A machine without a CPU cannot be checkpointed");
        return false;
    }
    return cp_devices_supported(errp);
}

int cp_machine_cpus(void)
{
    CPUState *cpu;
    int count = 0;

    CPU_FOREACH(cpu) {
        count++;
    }
    return count;
}

int cp_machine_spare_cores(void)
{
    return MAX(1, (int)g_get_num_processors() - cp_machine_cpus());
}

void cp_machine_force_runstate(RunState state)
{
    if (runstate_check(RUN_STATE_RESTORE_VM)) {
        runstate_set(RUN_STATE_PRELAUNCH);
    }
    /* Of all run states, only this one leads to any that we may need. */
    runstate_set(RUN_STATE_FINISH_MIGRATE);
    runstate_set(state);
}

void cp_machine_describe(CpMachine *machine)
{
    machine->type = g_strdup(MACHINE_GET_CLASS(current_machine)->name);
    machine->kvm = kvm_enabled();
    machine->ram_size = current_machine->ram_size;
    machine->cpus = cp_machine_cpus();
    machine->cpu = cp_cpu_describe();
    machine->hardware = cp_hardware_describe();
    machine->powered_off = guest_shut_down &&
                           runstate_check(RUN_STATE_SHUTDOWN);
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
    if (machine->cpus != cp_machine_cpus()) {
        g_autofree char *options = cp_topology_options(machine);

        error_setg(errp, "the checkpoint has %" PRId64 " vCPU%s; start with %s",
                   machine->cpus, machine->cpus == 1 ? "" : "s", options);
        return false;
    }
    return cp_cpu_check(machine, errp);
}
