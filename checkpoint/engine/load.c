/*
 * Loading one checkpoint, or else changing nothing
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block.h"
#include "checkpoint/hooks.h"
#include "checkpoint/replay.h"
#include "cp/block/journal.h"
#include "cp/checkpoint/format/format.h"
#include "cp/checkpoint/ram/lazy.h"
#include "cp/migration/devices.h"
#include "cp/target/target.h"
#include "migration/global_state.h"
#include "qapi/error.h"
#include "qemu/units.h"
#include "system/runstate.h"
#include "trace/trace-cp.h"
#include "load.h"
#include "vm.h"

#define DEVICE_STATE_MAX (4 * GiB)

static const CpLoadOps *const participants[] = {
    &cp_load_scraps,
    &cp_load_ram,
    &cp_load_boot,
    &cp_load_boot_files,
    &cp_load_boot_images,
    &cp_load_disks,
    &cp_load_links,
};

typedef struct Run {
    CpLoad *load;
    void *state[ARRAY_SIZE(participants)];
    GBytes *devices;
    bool wrecked; /* the VM is neither the checkpoint nor what it was */
} Run;

/* What the last rollback read and checked */
static struct {
    int64_t id;
    uint32_t uid;
    CpMachine *machine;
    GBytes *devices;
} last;

static bool rolling_back;
static bool resetting;

bool cp_rolling_back(void)
{
    return rolling_back;
}

bool cp_load_resetting(void)
{
    return resetting;
}

bool cp_load_keeps(const CpLoad *load, const char *name)
{
    const CpMapRoot *from = load->base ? cp_manifest_map(load->base, name, NULL)
                                       : NULL;
    const CpMapRoot *to = cp_manifest_map(load->manifest, name, NULL);

    return from && to && from->ref == to->ref && from->size == to->size;
}

void cp_load_forget(void)
{
    g_clear_pointer(&last.machine, qapi_free_CpMachine);
    g_clear_pointer(&last.devices, g_bytes_unref);
    cp_ram_changes_forget();
}

static bool read_machine(Run *run, Error **errp)
{
    CpLoad *load = run->load;

    load->again = load->base && last.machine && load->base->id == last.id &&
                  load->manifest->id == last.id &&
                  load->manifest->uid == last.uid;
    if (load->again) {
        load->machine = g_steal_pointer(&last.machine);
        run->devices = g_steal_pointer(&last.devices);
        return true;
    }
    load->machine = cp_machine_read(load->store, load->manifest, errp);
    if (!load->machine || !cp_machine_check(load->machine, errp)) {
        return false;
    }
    run->devices = cp_store_read_blob(load->store, load->manifest,
                                      CP_DEVICES_MAP, DEVICE_STATE_MAX, errp);
    return run->devices;
}

static bool check_machine(Run *run, Error **errp)
{
    return cp_machine_ready(errp) && read_machine(run, errp) &&
           cp_devices_check(run->load->machine->sections, run->devices, errp);
}

static bool check_parts(Run *run, Error **errp)
{
    CpLoad *load = run->load;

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
    run->load->reset = true;
    resetting = true;
    qemu_system_reset(SHUTDOWN_CAUSE_SNAPSHOT_LOAD);
    resetting = false;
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

static bool commit(Run *run, Error **errp)
{
    for (int i = 0; i < ARRAY_SIZE(participants) && !run->wrecked; i++) {
        run->wrecked = participants[i]->commit &&
                       !participants[i]->commit(run->state[i], errp);
    }
    if (run->wrecked) {
        revert(run);
    }
    return !run->wrecked;
}

static bool replace_state(Run *run, Error **errp)
{
    CpMachine *machine = run->load->machine;
    g_autoptr(CpSectionList) old_sections = NULL;
    g_autoptr(GBytes) old_devices = cp_devices_save(&old_sections, errp);

    if (!old_devices) {
        return false;
    }
    trace_cp_load_step("saved");
    run->load->touched = true;
    for (int i = 0; i < ARRAY_SIZE(participants); i++) {
        if (participants[i]->apply &&
            !participants[i]->apply(run->state[i], errp)) {
            revert(run);
            return false;
        }
    }
    trace_cp_load_step("applied");
    if (rolling_back &&
        cp_devices_roll_back(&(CpDevices) { old_sections, old_devices },
                             &(CpDevices) { machine->sections,
                                            run->devices })) {
        cp_cpu_adopt(machine->cpu);
        return true;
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
    if (loaded && run->load->base) {
        qapi_free_CpMachine(last.machine);
        g_bytes_unref(last.devices);
        last.id = run->load->manifest->id;
        last.uid = run->load->manifest->uid;
        last.machine = g_steal_pointer(&run->load->machine);
        last.devices = g_steal_pointer(&run->devices);
    } else {
        cp_load_forget();
    }
    g_clear_pointer(&run->devices, g_bytes_unref);
    g_clear_pointer(&run->load->machine, qapi_free_CpMachine);
}

bool cp_load(CpLoad *load, Error **errp)
{
    ERRP_GUARD();
    Run run = { .load = load };
    bool live, loaded = true;

    cp_lazy_settle();
    if (!cp_lazy_check(NULL)) {
        load->base = NULL;
    }
    live = runstate_is_live(runstate_get());
    trace_cp_load_step("begun");
    if (!check_machine(&run, errp) ||
        (!load->base && !check_parts(&run, errp))) {
        end(&run, false);
        return false;
    }

    trace_cp_load_step("checked");
    global_state_store();
    rolling_back = load->base;
    if (live) {
        cp_pause_for_load(load->quiet);
    }
    trace_cp_load_step("stopped");
    /* What a rollback has to do depends on the last write. */
    if (rolling_back) {
        bdrv_drain_all();
        loaded = check_parts(&run, errp);
    }
    if (loaded) {
        bdrv_drain_all_begin();
        loaded = replace_state(&run, errp) && commit(&run, errp);
        trace_cp_load_step("replaced");
        bdrv_drain_all_end();
    }
    /* A replay has to end in just the state that was recorded. */
    load->rebooted = loaded && load->machine->powered_off && !cp_replay_on;
    end(&run, loaded);
    trace_cp_load_step("tidied");

    if (load->rebooted) {
        qemu_system_reset(SHUTDOWN_CAUSE_SUBSYSTEM_RESET);
    }
    if (run.wrecked) {
        error_prepend(errp, cp_journal_check(NULL)
                      ? "the VM's earlier state could not be put back "
                        "either, so load another checkpoint or reset it: "
                      : "the VM stays stopped until you mend this, and load "
                        "again or restart QEMU: ");
        cp_machine_force_runstate(RUN_STATE_INTERNAL_ERROR);
    } else if (live) {
        cp_pause_resume_loaded(load->quiet);
    } else if (loaded) {
        cp_machine_force_runstate(RUN_STATE_PAUSED);
    }
    rolling_back = false;
    cp_lazy_fill();
    trace_cp_load_step("ended");
    return loaded;
}
