/*
 * Giving a loaded VM a new generation id
 *
 * A guest that sees the id of the vmgenid device change knows that it may be a
 * copy, and reseeds its random numbers.  A load brings back the id that the
 * guest saw, and that is changed only once the load has succeeded.  So to the
 * dirty log, it is a write like any other.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "cp/checkpoint/engine/load.h"
#include "cp/migration/devices.h"
#include "hw/acpi/vmgenid.h"
#include "qemu/error-report.h"
#include "system/replay.h"
#include "system/runstate.h"
#include "generation.h"
#include "hardware.h"
#include "vmgenid.h"

/* A new id is due, unless the loaded VM turns out to be for a simulation. */
static bool due;
/* The log being played has a notification at each checkpoint. */
static bool log_has_notifications;

bool cp_generation_is_handled(void)
{
    return cp_section_loading &&
           !(log_has_notifications && replay_mode == REPLAY_MODE_PLAY);
}

static bool publish(void)
{
    bool told = cp_vmgenid_publish();

    /* A replay would not know when the input was let through. */
    if (told && replay_mode == REPLAY_MODE_NONE) {
        cp_generation_hold_input();
    }
    return told;
}

static bool renew(void)
{
    due = false;
    qemu_uuid_generate(cp_vmgenid_id());
    return publish();
}

void cp_generation_keep(void)
{
    due = false;
}

/* Only the QEMUs that notified at each checkpoint have described the id. */
static void *generation_check(CpLoad *load, Error **errp)
{
    log_has_notifications = false;
    if (!cp_vmgenid_id() || replay_mode != REPLAY_MODE_PLAY) {
        return load;
    }
    for (CpComponentList *c = load->machine->hardware; c; c = c->next) {
        const char *guid = cp_component_get(c->value, VMGENID_GUID);

        if (guid && !g_strcmp0(cp_component_get(c->value, "driver"),
                               TYPE_VMGENID)) {
            log_has_notifications =
                !qemu_uuid_parse(guid, cp_vmgenid_id());
        }
    }
    return load;
}

/* What an earlier load has begun concerns a state that is gone. */
static void generation_replaced(void)
{
    due = false;
    cp_generation_release_input();
}

static void generation_end(void *opaque, bool loaded)
{
    CpLoad *load = opaque;
    /* A recovery, too, comes from the guest, but is served by its own code. */
    bool guests_own = load->req->from_guest &&
                      load->req->serve == cp_serve_load;
    bool told = false;

    if (!loaded) {
        return;
    }
    due = false;
    /* Only this option shows that several copies are to run. */
    if (load->opts->share_ram && !load->verbatim && !cp_vmgenid_is_watched()) {
        warn_report_once("This clone's guest will draw the same random "
                         "numbers as the others; take the checkpoint of one "
                         "that has booted with -device vmgenid and a driver");
    }
    if (!cp_vmgenid_id()) {
        /* There is nothing to tell. */
    } else if (load->verbatim && !cp_session()) {
        cp_vmgenid_adopt();
        due = replay_mode == REPLAY_MODE_RECORD && !guests_own;
    } else if (guests_own) {
        /* The checkpoint's id may be older, and then other VMs have it too. */
        told = publish();
    } else {
        told = renew();
        if (cp_vmgenid_was_given() && load->kind == CP_LOAD_FRESH) {
            warn_report("guid= of vmgenid is only the id that a VM boots with; "
                        "the load has drawn a new one");
        }
    }
    /* Not earlier, or what an earlier load holds back would get in first. */
    if (!told) {
        cp_generation_release_input();
    }
}

const CpLoadOps cp_load_generation = {
    .check = generation_check,
    .end = generation_end,
};

static void vm_state_changed(void *unused, bool running, RunState state)
{
    if (running && due) {
        renew();
    }
}

/* The first checkpoint must have the new id, since no replay log tells of it */
static void generation_started(CpSession *session, const CpStartOptions *opts)
{
    if (due) {
        renew();
    }
}

static void generation_init(void)
{
    cp_vmgenid_init();
    qemu_add_vm_change_state_handler(vm_state_changed, NULL);
}

const CpListener cp_generation_listener = {
    .init = generation_init,
    .started = generation_started,
    .replaced = generation_replaced,
};
