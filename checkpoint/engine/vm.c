/*
 * Following the VM's life, and what rules out a checkpoint or a load
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "hw/core/cpu.h"
#include "migration/misc.h"
#include "migration/register.h"
#include "qapi/error.h"
#include "system/runstate.h"
#include "internal.h"

void cp_init(void)
{
    NOTIFY_LISTENERS(init);
    cp_guest_requests_init();
}

static void vm_state_changed(void *opaque, bool running, RunState state)
{
    if (running && !cp_in_pause) {
        cp_note_running();
    } else if (state == RUN_STATE_SHUTDOWN && cp_active()) {
        cp_submit_closing_stop();
    }
}

/* A wakeup sets the run state without telling the handlers. */
static void woke_up(Notifier *notifier, void *data)
{
    cp_note_running();
}

/* loadvm replaces RAM without a trace in the dirty log. */
static int loadvm_begins(QEMUFile *f, void *opaque, Error **errp)
{
    cp_note_replaced();
    return 0;
}

void cp_vm_follow(void)
{
    static const SaveVMHandlers handlers = { .load_setup = loadvm_begins };
    static Notifier wakeup = { .notify = woke_up };

    qemu_add_vm_change_state_handler(vm_state_changed, NULL);
    qemu_register_wakeup_notifier(&wakeup);
    register_savevm_live("checkpoint", 0, 1, &handlers, NULL);
}

bool cp_vm_migrating(void)
{
    return migration_is_running() || migration_in_incoming_postcopy() ||
           runstate_check(RUN_STATE_INMIGRATE) ||
           runstate_check(RUN_STATE_FINISH_MIGRATE) ||
           runstate_check(RUN_STATE_POSTMIGRATE);
}

bool cp_vm_check(Error **errp)
{
    if (runstate_check(RUN_STATE_POSTMIGRATE)) {
        error_setg(errp, "The VM has migrated away; use cont to take it back");
        return false;
    }
    if (cp_vm_migrating()) {
        error_setg(errp, "A migration is in progress; wait for it to end, or "
                   "use migrate_cancel");
        return false;
    }
    if (!first_cpu) {
        error_setg(errp, "A machine without a CPU cannot be checkpointed");
        return false;
    }
    return LISTENERS_AGREE(check_vm, errp);
}

int cp_vm_cpus(void)
{
    CPUState *cpu;
    int count = 0;

    CPU_FOREACH(cpu) {
        count++;
    }
    return count;
}

int cp_vm_spare_cores(void)
{
    return MAX(1, cp_host_cores() - cp_vm_cpus());
}
