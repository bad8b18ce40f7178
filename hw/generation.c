/*
 * Giving a loaded VM a new generation id
 *
 * A guest that sees the id of the vmgenid device change knows that it may be a
 * copy, and reseeds its random numbers.  The id is in three places: the device,
 * the guest's RAM, and a file of fw_cfg from which the firmware copies it there
 * at each boot.  A load brings back the last two, and they are changed only
 * once it has succeeded.  So to the dirty log, that is a write like any other.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "cp/checkpoint/engine/load.h"
#include "cp/migration/devices.h"
#include "exec/cpu-common.h"
#include "hw/acpi/acpi_dev_interface.h"
#include "hw/acpi/vmgenid.h"
#include "hw/boards.h"
#include "qemu/error-report.h"
#include "qobject/qdict.h"
#include "system/replay.h"
#include "system/runstate.h"
#include "system/system.h"
#include "fw-cfg-files.h"
#include "generation.h"
#include "hardware.h"

static VmGenIdState *device; /* NULL if the VM has none that works */
static DeviceState *acpi;
static bool guid_given;
/* A new id is due, unless the loaded VM turns out to be for a simulation. */
static bool due;
/* The log being played has a notification at each checkpoint. */
static bool log_has_notifications;

bool cp_generation_is_handled(void)
{
    return cp_section_loading &&
           !(log_has_notifications && replay_mode == REPLAY_MODE_PLAY);
}

/* 0 until the firmware has run. */
static uint32_t guest_address(void)
{
    return ldl_le_p(device->vmgenid_addr_le);
}

/* Give the guest the device's id, and tell it if it had another. */
static void publish(void)
{
    static uint8_t file[VMGENID_FW_CFG_SIZE];
    QemuUUID id = qemu_uuid_bswap(device->guid), old;

    memcpy(file + VMGENID_GUID_OFFSET, &id, sizeof(id));
    cp_fw_cfg_file_set(VMGENID_GUID_FW_CFG_FILE, file, sizeof(file));
    if (!guest_address()) {
        return;
    }
    cpu_physical_memory_read(guest_address(), &old, sizeof(old));
    if (qemu_uuid_is_equal(&id, &old)) {
        return;
    }
    cpu_physical_memory_write(guest_address(), &id, sizeof(id));
    acpi_send_event(acpi, ACPI_VMGENID_CHANGE_STATUS);
    /* A replay would not know when the input was let through. */
    if (replay_mode == REPLAY_MODE_NONE) {
        cp_generation_hold_input(acpi);
    }
}

/* The other way round, for query-vm-generation-id. */
static void adopt(void)
{
    size_t size;
    const uint8_t *file = cp_fw_cfg_file_get(VMGENID_GUID_FW_CFG_FILE, &size);
    QemuUUID id;

    if (guest_address()) {
        cpu_physical_memory_read(guest_address(), &id, sizeof(id));
    } else if (size == VMGENID_FW_CFG_SIZE) {
        memcpy(&id, file + VMGENID_GUID_OFFSET, sizeof(id));
    } else {
        return;
    }
    device->guid = qemu_uuid_bswap(id);
}

static void renew(void)
{
    due = false;
    qemu_uuid_generate(&device->guid);
    publish();
}

void cp_generation_keep(void)
{
    due = false;
}

/*
 * The guest of a checkpoint without the device has never heard of it.  But it
 * may have read the numbers of fw_cfg's files, which the device's have shifted.
 */
static void remove_device(void)
{
    cp_fw_cfg_file_remove(VMGENID_GUID_FW_CFG_FILE);
    cp_fw_cfg_file_remove(VMGENID_ADDR_FW_CFG_FILE);
    /* It cannot unregister its reset handler, so it must never be freed. */
    object_unparent(object_ref(g_steal_pointer(&device)));
    acpi = NULL;
    warn_report("The checkpoint was taken without -device vmgenid, so this VM "
                "goes on without it too, and its guest repeats the random "
                "numbers of other loads; boot it anew with that device");
}

static bool has_device(const CpMachine *machine)
{
    for (CpSectionList *s = machine->sections; s; s = s->next) {
        if (g_str_equal(s->value->name, TYPE_VMGENID)) {
            return true;
        }
    }
    return false;
}

/* Only the QEMUs that notified at each checkpoint have described the id. */
static void *generation_check(CpLoad *load, Error **errp)
{
    log_has_notifications = false;
    if (!device || replay_mode != REPLAY_MODE_PLAY) {
        return load;
    }
    for (CpComponentList *c = load->machine->hardware; c; c = c->next) {
        const char *guid = cp_component_get(c->value, VMGENID_GUID);

        if (guid && !g_strcmp0(cp_component_get(c->value, "driver"),
                               TYPE_VMGENID)) {
            log_has_notifications = !qemu_uuid_parse(guid, &device->guid);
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

    if (!loaded || !device) {
        return;
    }
    generation_replaced();
    if (!has_device(load->machine)) {
        remove_device();
    } else if (load->verbatim && !cp_session()) {
        adopt();
        due = replay_mode == REPLAY_MODE_RECORD && !guests_own;
    } else if (guests_own) {
        /* The checkpoint's id may be older, and then other VMs have it too. */
        publish();
    } else {
        renew();
        if (guid_given && load->kind == CP_LOAD_FRESH) {
            warn_report("guid= of vmgenid is only the id that a VM boots with; "
                        "the load has drawn a new one");
        }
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

/* The device cannot be plugged later, and a search takes long. */
static void find_device(Notifier *notifier, void *unused)
{
    const char *firmware = current_machine->firmware;
    size_t size;

    /* A microvm accepts the device, but does not show it to the guest. */
    if (!cp_fw_cfg_file_get(VMGENID_GUID_FW_CFG_FILE, &size)) {
        return;
    }
    device = VMGENID(find_vmgenid_dev());
    acpi = DEVICE(object_resolve_path_type("", TYPE_ACPI_DEVICE_IF, NULL));
    qemu_add_vm_change_state_handler(vm_state_changed, NULL);
    if (firmware && g_str_has_suffix(firmware, "qboot.rom")) {
        warn_report("qboot halts on a machine with -device vmgenid; leave out "
                    "that device, or -bios");
    }
}

/* This hides nothing; but the device does not remember if its id was given. */
static bool see_options(DeviceListener *listener, const QDict *opts,
                        bool from_json, Error **errp)
{
    const char *guid = qdict_get_try_str(opts, VMGENID_GUID);

    guid_given |= !g_strcmp0(qdict_get_try_str(opts, "driver"), TYPE_VMGENID) &&
                  guid && strcmp(guid, "auto");
    return false;
}

static void generation_init(void)
{
    static DeviceListener listener = { .hide_device = see_options };
    static Notifier done = { .notify = find_device };

    device_listener_register(&listener);
    qemu_add_machine_init_done_notifier(&done);
}

const CpListener cp_generation_listener = {
    .init = generation_init,
    .started = generation_started,
    .replaced = generation_replaced,
};
