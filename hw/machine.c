/*
 * The machine as a whole: describing it, and comparing it with a checkpoint's
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/capture.h"
#include "cp/checkpoint/engine/load.h"
#include "cp/checkpoint/engine/vm.h"
#include "cp/target/target.h"
#include "hw/boards.h"
#include "qapi/error.h"
#include "system/kvm.h"
#include "system/runstate.h"
#include "hardware.h"

static bool guest_shut_down;

static void note_shutdown(Notifier *notifier, void *cause)
{
    guest_shut_down = shutdown_caused_by_guest(*(ShutdownCause *)cause);
}

static void machine_init(void)
{
    static Notifier shutdown = { .notify = note_shutdown };

    qemu_register_shutdown_notifier(&shutdown);
    cp_target_init();
    cp_hardware_init();
}

static void machine_started(CpSession *session, const CpStartOptions *opts)
{
    cp_cpu_warn_unportable();
}

/* Such a load may have changed the CPU, and what devices report. */
static void machine_loaded(const CpLoad *load)
{
    if (load->kind == CP_LOAD_FRESH || load->kind == CP_LOAD_FULL) {
        cp_hardware_changed();
    }
}

const CpListener cp_machine_listener = {
    .init = machine_init,
    .check_vm = cp_target_check,
    .started = machine_started,
    .loaded = machine_loaded,
};

static void machine_describe(void *opaque)
{
    CpMachine *machine = ((CpCapture *)opaque)->machine;

    machine->arch = g_strdup(cp_arch->name);
    machine->type = g_strdup(MACHINE_GET_CLASS(current_machine)->name);
    machine->kvm = kvm_enabled();
    machine->ram_size = current_machine->ram_size;
    machine->cpus = cp_vm_cpus();
    machine->cpu = cp_cpu_describe();
    machine->hardware = cp_hardware_describe();
    machine->powered_off = guest_shut_down &&
                           runstate_check(RUN_STATE_SHUTDOWN);
}

/* A vCPU may have finished an unplug since machine_describe(). */
static bool machine_outdated(void *opaque)
{
    return ((CpCapture *)opaque)->machine->cpus != cp_vm_cpus();
}

static bool machine_freeze(void *opaque, Error **errp)
{
    CpMachine *machine = ((CpCapture *)opaque)->machine;

    machine->powering_off = cp_guest_requests_power_off();
    machine->has_powering_off = machine->powering_off;
    return true;
}

const CpCaptureOps cp_capture_machine = {
    .before_pause = machine_describe,
    .outdated = machine_outdated,
    .freeze = machine_freeze,
};

static bool check_arch(const CpMachine *machine, Error **errp)
{
    const CpArch *arch = cp_arch_of(machine, errp);

    if (arch && arch != cp_arch) {
        error_setg(errp, "the checkpoint's architecture is %s; load it with "
                   "qemu-system-%s", arch->name, arch->name);
    }
    return arch == cp_arch;
}

static void *machine_check(CpLoad *load, Error **errp)
{
    CpMachine *machine = load->machine;
    uint64_t ram = machine->ram_size;

    if (load->again) {
        return machine;
    }
    if (!check_arch(machine, errp)) {
        return NULL;
    }
    if (strcmp(machine->type, MACHINE_GET_CLASS(current_machine)->name)) {
        error_setg(errp, "the checkpoint is of machine type %s; start with "
                   "-machine %s", machine->type, machine->type);
        return NULL;
    }
    if (ram != current_machine->ram_size) {
        bool whole = ram % MiB == 0;

        ram /= whole ? MiB : KiB;
        error_setg(errp, "the checkpoint has %" PRIu64 " %s of RAM; start with "
                   "-m %" PRIu64 "%s", ram, whole ? "MiB" : "KiB", ram,
                   whole ? "" : "K");
        return NULL;
    }
    if (machine->cpus != cp_vm_cpus()) {
        g_autofree char *options = cp_topology_options(machine);

        error_setg(errp, "the checkpoint has %" PRId64 " vCPU%s; start with %s",
                   machine->cpus, machine->cpus == 1 ? "" : "s", options);
        return NULL;
    }
    return cp_hardware_check_board(machine, errp) && cp_cpu_check(machine, errp)
           ? machine : NULL;
}

static bool machine_commit(void *machine, Error **errp)
{
    cp_cpu_adopt(((CpMachine *)machine)->cpu);
    return true;
}

const CpLoadOps cp_load_machine = {
    .check = machine_check,
    .check_while_running = true,
    .commit = machine_commit,
};
