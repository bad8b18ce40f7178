/*
 * Loading one checkpoint, or else changing nothing
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block.h"
#include "checkpoint/devices.h"
#include "checkpoint/lazy.h"
#include "checkpoint/load.h"
#include "checkpoint/machine.h"
#include "checkpoint/x86.h"
#include "migration/global_state.h"
#include "qapi/error.h"
#include "qemu/units.h"
#include "system/runstate.h"
#include "trace/trace-cp.h"

#define DEVICE_STATE_MAX (4 * GiB)

static const CpLoadOps *const participants[] = {
    &cp_load_ram,
    &cp_load_boot,
    &cp_load_boot_files,
    &cp_load_disks,
};

typedef struct Run {
    CpLoad *load;
    void *state[ARRAY_SIZE(participants)];
    GBytes *devices;
    bool wrecked; /* the VM is neither the checkpoint nor what it was */
} Run;

static bool check(Run *run, Error **errp)
{
    CpLoad *load = run->load;

    if (!cp_machine_ready(errp)) {
        return false;
    }
    load->machine = cp_machine_read(load->store, load->manifest, errp);
    if (!load->machine || !cp_machine_check(load->machine, errp)) {
        return false;
    }
    run->devices = cp_store_read_blob(load->store, load->manifest,
                                      CP_DEVICES_MAP, DEVICE_STATE_MAX, errp);
    if (!run->devices ||
        !cp_devices_check(load->machine->sections, run->devices, errp)) {
        return false;
    }
    for (int i = 0; i < ARRAY_SIZE(participants); i++) {
        run->state[i] = participants[i]->check(load, errp);
        if (!run->state[i]) {
            return false;
        }
    }
    return true;
}

static void revert(Run *run)
{
    for (int i = ARRAY_SIZE(participants) - 1; i >= 0; i--) {
        if (participants[i]->revert) {
            participants[i]->revert(run->state[i]);
        }
    }
}

/*
 * Without the reset, whatever a section leaves out would keep its value from
 * the abandoned run.  But it also writes ROMs to RAM, and discards some.
 */
static bool reset(Run *run, const CpSectionList *sections, GBytes *devices,
                  Error **errp)
{
    trace_cp_load_step("applied");
    qemu_system_reset(SHUTDOWN_CAUSE_SNAPSHOT_LOAD);
    trace_cp_load_step("reset");
    if (!cp_devices_load(sections, devices, true, errp)) {
        return false;
    }
    for (int i = 0; i < ARRAY_SIZE(participants); i++) {
        if (participants[i]->repair &&
            !participants[i]->repair(run->state[i], errp)) {
            return false;
        }
    }
    return true;
}

static bool confirm(Run *run, Error **errp)
{
    for (int i = 0; i < ARRAY_SIZE(participants); i++) {
        if (participants[i]->confirm &&
            !participants[i]->confirm(run->state[i], errp)) {
            return false;
        }
    }
    return true;
}

static bool replace_state(Run *run, Error **errp)
{
    CpMachine *machine = run->load->machine;
    g_autoptr(CpSectionList) old_sections = NULL;
    g_autoptr(GBytes) old_devices = cp_devices_save(&old_sections, errp);

    if (!old_devices) {
        return false;
    }
    run->load->touched = true;
    for (int i = 0; i < ARRAY_SIZE(participants); i++) {
        if (participants[i]->apply &&
            !participants[i]->apply(run->state[i], errp)) {
            revert(run);
            return false;
        }
    }
    if (reset(run, machine->sections, run->devices, errp) &&
        cp_devices_load(machine->sections, run->devices, false, errp) &&
        confirm(run, errp)) {
        cp_cpu_adopt(machine->cpu);
        return true;
    }

    run->wrecked = !reset(run, old_sections, old_devices, NULL);
    revert(run);
    run->wrecked |= !cp_devices_load(old_sections, old_devices, false, NULL);
    return false;
}

static void end(Run *run, bool loaded)
{
    for (int i = 0; i < ARRAY_SIZE(participants) && run->state[i]; i++) {
        participants[i]->end(run->state[i], loaded);
    }
    g_clear_pointer(&run->devices, g_bytes_unref);
    g_clear_pointer(&run->load->machine, qapi_free_CpMachine);
}

bool cp_load(CpLoad *load, Error **errp)
{
    ERRP_GUARD();
    Run run = { .load = load };
    bool live, loaded;

    cp_lazy_settle();
    live = runstate_is_live(runstate_get());
    trace_cp_load_step("begun");
    if (!check(&run, errp)) {
        end(&run, false);
        return false;
    }

    trace_cp_load_step("checked");
    global_state_store();
    if (live) {
        vm_stop(RUN_STATE_RESTORE_VM);
    }
    bdrv_drain_all_begin();
    loaded = replace_state(&run, errp);
    trace_cp_load_step("replaced");
    bdrv_drain_all_end();
    end(&run, loaded);

    if (run.wrecked) {
        error_prepend(errp, "the VM's earlier state could not be put back "
                      "either, so load another checkpoint or reset it: ");
        if (live) {
            runstate_set(RUN_STATE_PRELAUNCH);
        }
        cp_machine_force_runstate(RUN_STATE_INTERNAL_ERROR);
    } else if (live) {
        vm_start();
    } else if (loaded) {
        cp_machine_force_runstate(RUN_STATE_PAUSED);
    }
    cp_lazy_fill();
    trace_cp_load_step("ended");
    return loaded;
}
