/*
 * Refusing, by name, the devices that checkpoints or a replay would get wrong
 *
 * tests/test_devices.py takes each of QEMU's devices through all of that, and
 * shows which belong in the lists here.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/exports.h"
#include "cp/checkpoint/engine/capture.h"
#include "cp/checkpoint/replay/replay.h"
#include "hw/pci/pci_device.h"
#include "migration/migration.h"
#include "migration/register.h"
#include "migration/vmstate.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-migration.h"
#include "devices.h"

/* Migration takes these without a word, and leaves registers behind. */
static const char *const unsaved[] = {
    "acpi-erst", "adlib", "ati-vga", "hyperv-testdev", "i2c-echo",
    "isa-applesmc", "pc-testdev", "pxb-cxl", "sdhci-pci", "virtio-pmem",
    /* Saving or loading these crashes QEMU. */
    "isa-vga", "uefi-vars-x64", NULL
};

/* These are not saved either, but only mark the place of a bus. */
static const char *const stateless[] = { "pxb", "pxb-pcie", NULL };

static const char *const unlogged[] = {
    /* The sound that waits to be played is in no checkpoint. */
    "AC97", "ES1370", "cs4231a", "gus", "hda-audio", "sb16",
    /* Under Linux's driver, a replay of this one goes another way. */
    "megasas-base",
    /* A load clears the command register of these, which nothing heeds. */
    "pxb", "pxb-pcie",
    /* These take input that is not in the log. */
    "ipmi-bmc-extern", "ivshmem-common", "tpm-if", "u2f-key", "vhost-user-base",
    "vhost-user-scsi", "vhost-vdpa-device", "vhost-vsock-common",
    "virtio-input-host-device", "x-pci-proxy-dev", "xen-device", NULL
};

typedef struct Search {
    bool (*test)(DeviceState *dev);
    DeviceState *found;
} Search;

static int visit(Object *obj, void *opaque)
{
    DeviceState *dev = (DeviceState *)object_dynamic_cast(obj, TYPE_DEVICE);
    Search *search = opaque;

    if (dev && dev->realized && search->test(dev)) {
        search->found = dev;
    }
    return !!search->found;
}

/* The first device that passes @test, or the device of which that is a part. */
static DeviceState *find_device(bool (*test)(DeviceState *dev))
{
    Search search = { test };
    DeviceState *dev;

    object_child_foreach_recursive(qdev_get_machine(), visit, &search);
    dev = search.found;
    while (dev && object_dynamic_cast(OBJECT(dev)->parent, TYPE_DEVICE)) {
        dev = DEVICE(OBJECT(dev)->parent);
    }
    return dev;
}

/* As the user has written it after -device. */
static char *name_of(DeviceState *dev)
{
    const char *driver = object_get_typename(OBJECT(dev));

    return dev->id ? g_strdup_printf("'%s' (id '%s')", driver, dev->id)
                   : g_strdup_printf("'%s'", driver);
}

static bool is_one_of(DeviceState *dev, const char *const *types)
{
    while (*types && !object_dynamic_cast(OBJECT(dev), *types)) {
        types++;
    }
    return *types;
}

static bool refuse_unsaved(DeviceState *dev, Error **errp)
{
    g_autofree char *name = name_of(dev);

    error_setg(errp, "This VM cannot be checkpointed: QEMU cannot save the "
               "state of device %s; start without it", name);
    return false;
}

static bool is_unmigratable(DeviceState *dev)
{
    return qdev_get_vmsd(dev) && qdev_get_vmsd(dev)->unmigratable;
}

/*
 * VMDK, VDI and the like cannot be handed over to a second QEMU, which would
 * have stale tables.  Checkpoints only use the image that this one has open.
 * QEMU tells its blockers apart by nothing but their text.
 */
static bool is_about_an_image(const char *reason)
{
    return g_pattern_match_simple("The * format used by node *", reason);
}

bool cp_blockers_check(Error **errp)
{
    g_autoptr(MigrationInfo) info = NULL;
    strList *l;
    DeviceState *dev;

    if (!migration_is_blocked(NULL)) {
        return true;
    }
    info = qmp_query_migrate(&error_abort);
    for (l = info->blocked_reasons; l; l = l->next) {
        if (is_about_an_image(l->value)) {
            continue;
        }
        dev = find_device(is_unmigratable);
        if (dev) {
            return refuse_unsaved(dev, errp);
        }
        error_setg(errp, "This VM cannot be checkpointed: %s; start without "
                   "that device or feature", l->value);
        return false;
    }
    return true;
}

static void note_owner(const char *name, uint32_t instance, int version,
                       const VMStateDescription *vmsd,
                       const SaveVMHandlers *ops, void *opaque,
                       void *owners)
{
    g_hash_table_add(owners, opaque);
}

static int owns_section(Object *obj, void *owners)
{
    return g_hash_table_contains(owners, obj);
}

/* Every PCI device has state: at least the addresses that it was given. */
static bool is_unsaved(DeviceState *dev)
{
    g_autoptr(GHashTable) owners = NULL;

    if (is_one_of(dev, unsaved)) {
        return true;
    }
    if (qdev_get_vmsd(dev) || !DEVICE_GET_CLASS(dev)->user_creatable ||
        !object_dynamic_cast(OBJECT(dev), TYPE_PCI_DEVICE) ||
        is_one_of(dev, stateless)) {
        return false;
    }
    owners = g_hash_table_new(NULL, NULL);
    cp_savevm_foreach(note_owner, owners);
    return !owns_section(OBJECT(dev), owners) &&
           !object_child_foreach(OBJECT(dev), owns_section, owners);
}

static bool is_unlogged(DeviceState *dev)
{
    return is_one_of(dev, unlogged);
}

/* EHCI starts requests in the pause, where no vCPU is left to complete them. */
static bool is_disk_on_ehci(DeviceState *dev)
{
    return object_dynamic_cast(OBJECT(dev), "usb-storage-dev") &&
           object_dynamic_cast(OBJECT(dev->parent_bus->parent), "pci-ehci-usb");
}

static bool check_replayable(Error **errp)
{
    DeviceState *disk = find_device(is_disk_on_ehci);
    DeviceState *dev = disk ?: find_device(is_unlogged);
    g_autofree char *name = dev ? name_of(dev) : NULL;

    if (dev) {
        error_setg(errp, "A run with device %s%s cannot be recorded exactly; "
                   "%s, or record without --exact", name,
                   disk ? " on EHCI" : "",
                   disk ? "put it on qemu-xhci" : "start without it");
    }
    return !dev;
}

/* The search takes too long to repeat at each checkpoint. */
static bool approved;

static void device_added(DeviceListener *listener, DeviceState *dev)
{
    approved = false;
}

static bool hardware_check(Error **errp)
{
    static DeviceListener listener;
    DeviceState *dev;

    if (approved) {
        return true;
    }
    dev = find_device(is_unsaved);
    if (dev) {
        return refuse_unsaved(dev, errp);
    }
    if (cp_replay_on && !check_replayable(errp)) {
        return false;
    }
    if (!listener.realize) {
        listener.realize = device_added;
        device_listener_register(&listener);
    }
    approved = true;
    return true;
}

const CpCaptureOps cp_capture_hardware = {
    .check = hardware_check,
};
