/*
 * Refusing, by name, the devices that checkpoints would get wrong
 *
 * tests/test_devices.py takes each of QEMU's devices through a checkpoint, a
 * rollback and a load, and shows which belong in the lists here.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/capture.h"
#include "hw/pci/pci_device.h"
#include "migration/migration.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-migration.h"
#include "devices.h"

/* Migration accepts these devices, but does not save all their registers. */
static const char *const unsaved_types[] = {
    "acpi-erst", "adlib", "ati-vga", "hyperv-testdev", "i2c-echo",
    "isa-applesmc", "pc-testdev", "pxb-cxl", "riscv-iommu-device", "sdhci-pci",
    "virtio-pmem",
    /* Saving or loading these crashes QEMU. */
    "isa-vga", "uefi-vars-sysbus", NULL
};

/* These are not saved either, but only mark the place of a bus. */
static const char *const stateless_types[] = { "pxb", "pxb-pcie", NULL };

typedef struct Search {
    bool (*test)(DeviceState *dev);
    DeviceState *found;
} Search;

/* A search is slow, so one that finds nothing counts until a device comes. */
static GSList *fruitless_tests;

static void device_added(DeviceListener *listener, DeviceState *dev)
{
    g_clear_pointer(&fruitless_tests, g_slist_free);
}

static int visit(Object *obj, void *opaque)
{
    DeviceState *dev = (DeviceState *)object_dynamic_cast(obj, TYPE_DEVICE);
    Search *search = opaque;

    if (dev && dev->realized && search->test(dev)) {
        search->found = dev;
    }
    return !!search->found;
}

char *cp_find_device(bool (*test)(DeviceState *dev))
{
    static DeviceListener listener;
    Search search = { .test = test };
    const char *driver;
    DeviceState *dev;

    if (!listener.realize) {
        listener.realize = device_added;
        device_listener_register(&listener);
    }
    if (g_slist_find(fruitless_tests, test)) {
        return NULL;
    }
    object_child_foreach_recursive(qdev_get_machine(), visit, &search);
    dev = search.found;
    if (!dev) {
        fruitless_tests = g_slist_prepend(fruitless_tests, test);
        return NULL;
    }
    while (object_dynamic_cast(OBJECT(dev)->parent, TYPE_DEVICE)) {
        dev = DEVICE(OBJECT(dev)->parent);
    }
    driver = object_get_typename(OBJECT(dev));
    return dev->id ? g_strdup_printf("'%s' (id '%s')", driver, dev->id)
                   : g_strdup_printf("'%s'", driver);
}

bool cp_device_is_one_of(DeviceState *dev, const char *const *types)
{
    while (*types && !object_dynamic_cast(OBJECT(dev), *types)) {
        types++;
    }
    return *types;
}

/* Fails if there is a device that passes @test. */
static bool refuse_unsaved(bool (*test)(DeviceState *dev), Error **errp)
{
    g_autofree char *name = cp_find_device(test);

    if (name) {
        error_setg(errp, "This VM cannot be checkpointed: QEMU cannot save the "
                   "state of device %s; start without it", name);
    }
    return !name;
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

    if (!migration_is_blocked(NULL)) {
        return true;
    }
    info = qmp_query_migrate(&error_abort);
    for (l = info->blocked_reasons; l; l = l->next) {
        if (is_about_an_image(l->value)) {
            continue;
        }
        if (refuse_unsaved(is_unmigratable, errp)) {
            error_setg(errp, "This VM cannot be checkpointed: %s; start "
                       "without that device or feature", l->value);
        }
        return false;
    }
    return true;
}

static int owns_section(Object *obj, void *sections)
{
    FOR_EACH_ELEMENT(Section, s, (GArray *)sections) {
        if (s->opaque == obj) {
            return true;
        }
    }
    return false;
}

/* Every PCI device has state: at least the addresses that it was given. */
static bool is_unsaved(DeviceState *dev)
{
    g_autoptr(GArray) sections = NULL;

    if (cp_device_is_one_of(dev, unsaved_types)) {
        return true;
    }
    if (qdev_get_vmsd(dev) || !DEVICE_GET_CLASS(dev)->user_creatable ||
        !object_dynamic_cast(OBJECT(dev), TYPE_PCI_DEVICE) ||
        cp_device_is_one_of(dev, stateless_types)) {
        return false;
    }
    sections = cp_sections_list();
    return !owns_section(OBJECT(dev), sections) &&
           !object_child_foreach(OBJECT(dev), owns_section, sections);
}

static bool refusals_check(Error **errp)
{
    return refuse_unsaved(is_unsaved, errp);
}

const CpCaptureOps cp_capture_refusals = { .check = refusals_check };
