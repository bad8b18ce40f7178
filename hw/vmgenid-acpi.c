/*
 * The vmgenid device of a PC
 *
 * The id is in three places: the device, the guest's RAM, and a file of fw_cfg
 * from which the firmware copies it there at each boot.
 *
 * Our tools add the device by themselves, so the options of a load may well
 * differ in it.  It has no registers, but its two files shift the numbers of
 * fw_cfg's others, which the guest may have read.  So it cannot just lie idle,
 * and a VM gets it just if its checkpoint has it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/load.h"
#include "exec/cpu-common.h"
#include "exec/ioport.h"
#include "hw/acpi/acpi.h"
#include "hw/acpi/acpi_dev_interface.h"
#include "hw/acpi/aml-build.h"
#include "hw/acpi/vmgenid.h"
#include "hw/boards.h"
#include "hw/nvram/fw_cfg.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qobject/qdict.h"
#include "system/system.h"
#include "fw-cfg-files.h"
#include "vmgenid.h"

#define FILES 2

/* A search for them would take as long as a small rollback. */
static struct {
    VmGenIdState *device; /* NULL unless the guest can see one */
    DeviceState *acpi; /* what sends its events; NULL if there can be none */
    bool guid_given; /* by the user */
} vmgenid;

/* By the load in progress */
static bool added;

QemuUUID *cp_vmgenid_id(void)
{
    return vmgenid.device ? &vmgenid.device->guid : NULL;
}

bool cp_vmgenid_was_given(void)
{
    return vmgenid.guid_given;
}

bool cp_vmgenid_is_watched(void)
{
    return vmgenid.device;
}

/* 0 until the firmware has run. */
static uint32_t guest_address(void)
{
    return ldl_le_p(vmgenid.device->vmgenid_addr_le);
}

bool cp_vmgenid_publish(void)
{
    static uint8_t file[VMGENID_FW_CFG_SIZE];
    QemuUUID id = qemu_uuid_bswap(vmgenid.device->guid), old;

    memcpy(file + VMGENID_GUID_OFFSET, &id, sizeof(id));
    cp_fw_cfg_file_set(VMGENID_GUID_FW_CFG_FILE, file, sizeof(file));
    if (!guest_address()) {
        return false;
    }
    cpu_physical_memory_read(guest_address(), &old, sizeof(old));
    if (qemu_uuid_is_equal(&id, &old)) {
        return false;
    }
    cpu_physical_memory_write(guest_address(), &id, sizeof(id));
    acpi_send_event(vmgenid.acpi, ACPI_VMGENID_CHANGE_STATUS);
    return true;
}

/* This is for query-vm-generation-id. */
void cp_vmgenid_adopt(void)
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
    vmgenid.device->guid = qemu_uuid_bswap(id);
}

/*
 * An OS disables an ACPI event while it handles it, and enables it again only
 * after its drivers have been told.
 */
bool cp_vmgenid_was_heard(void)
{
    Object *acpi = OBJECT(vmgenid.acpi);
    uint32_t status_port = object_property_get_uint(acpi, ACPI_PM_PROP_GPE0_BLK,
                                                    &error_abort);
    uint32_t enable_port = status_port + object_property_get_uint(
        acpi, ACPI_PM_PROP_GPE0_BLK_LEN, &error_abort) / 2;
    uint8_t enabled = cpu_inb(enable_port);

    /* A guest without ACPI, or one that has rebooted, enables no event. */
    return !enabled ||
           (enabled & ~cpu_inb(status_port) & ACPI_VMGENID_CHANGE_STATUS);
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

static bool add_device(Error **errp)
{
    /* The load and generation.c give the file its contents. */
    static char empty[VMGENID_FW_CFG_SIZE];
    FWCfgState *fw_cfg = fw_cfg_find();
    DeviceState *dev;

    if (be32_to_cpu(fw_cfg->files->count) + FILES > fw_cfg->file_slots) {
        error_setg(errp, "fw_cfg has no room for the files of the "
                   "checkpoint's vmgenid; start with fewer -fw_cfg");
        return false;
    }
    dev = qdev_new(TYPE_VMGENID);
    /* The guest that is being loaded has had it since it booted. */
    dev->hotplugged = false;
    object_property_add_child(machine_get_container("peripheral-anon"),
                              TYPE_VMGENID, OBJECT(dev));
    if (!qdev_realize_and_unref(dev, NULL, errp)) {
        object_unparent(OBJECT(dev));
        return false;
    }
    vmgenid.device = VMGENID(dev);
    vmgenid_add_fw_cfg(vmgenid.device, fw_cfg, &(GArray) { .data = empty });
    return true;
}

static void remove_device(void)
{
    cp_fw_cfg_file_remove(VMGENID_GUID_FW_CFG_FILE);
    cp_fw_cfg_file_remove(VMGENID_ADDR_FW_CFG_FILE);
    /* It does not unregister its reset handler, so it must never be freed. */
    object_unparent(object_ref(g_steal_pointer(&vmgenid.device)));
}

static bool vmgenid_apply(void *opaque, Error **errp)
{
    CpLoad *load = opaque;

    if (vmgenid.device || !vmgenid.acpi || !has_device(load->machine)) {
        return true;
    }
    added = add_device(errp);
    return added;
}

static void vmgenid_end(void *opaque, bool loaded)
{
    CpLoad *load = opaque;

    if (!loaded && added) {
        remove_device();
    } else if (loaded && vmgenid.device && !has_device(load->machine)) {
        remove_device();
        warn_report("The checkpoint was taken without -device vmgenid, so this "
                    "VM goes on without it too, and its guest repeats the "
                    "random numbers of other loads; boot it anew with that "
                    "device");
    }
    added = false;
}

const CpLoadOps cp_load_vmgenid = {
    .apply = vmgenid_apply,
    .end = vmgenid_end,
};

static void machine_done(Notifier *notifier, void *unused)
{
    Object *acpi = object_resolve_path_type("", TYPE_ACPI_DEVICE_IF, NULL);
    const char *firmware = current_machine->firmware;

    /* A microvm accepts the device, but does not show it to the guest. */
    if (!acpi || !object_property_find(acpi, ACPI_PM_PROP_GPE0_BLK) ||
        !cp_fw_cfg_file_exists(ACPI_BUILD_LOADER_FILE)) {
        return;
    }
    vmgenid.acpi = DEVICE(acpi);
    vmgenid.device = VMGENID(find_vmgenid_dev());
    if (vmgenid.device && firmware &&
        g_str_has_suffix(firmware, "qboot.rom")) {
        warn_report("qboot halts on a machine with -device vmgenid; leave out "
                    "that device, or -bios");
    }
}

/* This hides nothing; but the device does not remember if its id was given. */
static bool see_options(DeviceListener *listener, const QDict *opts,
                        bool from_json, Error **errp)
{
    const char *guid = qdict_get_try_str(opts, VMGENID_GUID);

    if (!g_strcmp0(qdict_get_try_str(opts, "driver"), TYPE_VMGENID)) {
        vmgenid.guid_given = guid && strcmp(guid, "auto");
    }
    return false;
}

void cp_vmgenid_init(void)
{
    static DeviceListener listener = { .hide_device = see_options };
    static Notifier done = { .notify = machine_done };

    device_listener_register(&listener);
    qemu_add_machine_init_done_notifier(&done);
}
