/*
 * Describing the vmgenid of vmgenid-tree.c to a guest that boots with ACPI
 *
 * Such a guest ignores the device tree.  Its driver wants a notification, so an
 * event device of its own turns the interrupt into one.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "hw/acpi/aml-build.h"
#include "hw/platform-bus.h"

#define NOTIFY_CHANGED 0x80

static Aml *id_device(uint64_t address)
{
    Aml *dev = aml_device("VGEN");
    Aml *halves = aml_package(2);

    aml_append(dev, aml_name_decl("_HID", aml_string("QEMUVGID")));
    aml_append(dev, aml_name_decl("_CID", aml_string("VM_Gen_Counter")));
    aml_append(dev, aml_name_decl("_DDN", aml_string("VM_Gen_Counter")));
    aml_append(halves, aml_int(extract64(address, 0, 32)));
    aml_append(halves, aml_int(extract64(address, 32, 32)));
    aml_append(dev, aml_name_decl("ADDR", halves));
    return dev;
}

static Aml *event_device(uint32_t irq)
{
    Aml *dev = aml_device("VGED");
    Aml *resources = aml_resource_template();
    Aml *event = aml_method("_EVT", 1, AML_SERIALIZED);

    aml_append(dev, aml_name_decl("_HID", aml_string("ACPI0013")));
    aml_append(dev, aml_name_decl("_UID", aml_string("VGED")));
    aml_append(resources, aml_interrupt(AML_CONSUMER, AML_EDGE, AML_ACTIVE_HIGH,
                                        AML_EXCLUSIVE, &irq, 1));
    aml_append(dev, aml_name_decl("_CRS", resources));
    aml_append(event, aml_notify(aml_name("VGEN"), aml_int(NOTIFY_CHANGED)));
    aml_append(dev, event);
    return dev;
}

void cp_vmgenid_add_aml(Aml *scope, DeviceState *bus, uint64_t base,
                        uint32_t first_irq)
{
    PlatformBusDevice *pbus = PLATFORM_BUS_DEVICE(bus);
    SysBusDevice *dev =
        SYS_BUS_DEVICE(object_resolve_path_type("", "vmgenid", NULL));

    if (dev) {
        aml_append(scope,
                   id_device(base + platform_bus_get_mmio_addr(pbus, dev, 0)));
        aml_append(scope, event_device(first_irq +
                                       platform_bus_get_irqn(pbus, dev, 0)));
    }
}
