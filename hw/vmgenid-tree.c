/*
 * -device vmgenid for machines with a device tree
 *
 * It has 16 bytes to read, and an interrupt that says that they have changed.
 * Linux finds it in the tree from 6.10 on, and through ACPI from 5.18.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <libfdt.h>
#include "checkpoint/hooks.h"
#include "cp/checkpoint/engine/load.h"
#include "hw/boards.h"
#include "hw/irq.h"
#include "hw/sysbus.h"
#include "migration/vmstate.h"
#include "qapi/error.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "system/device_tree.h"
#include "vmgenid.h"

#define TYPE_CP_VMGENID "vmgenid"
OBJECT_DECLARE_SIMPLE_TYPE(CpVmgenid, CP_VMGENID)

/* Linux's driver reads the id, and crashes at an interrupt just after that. */
#define PROBE_NS (100 * SCALE_MS)
#define EDGE_RISING 1

struct CpVmgenid {
    SysBusDevice parent;
    MemoryRegion registers;
    qemu_irq irq;
    QemuUUID id;

    /* Only these are saved. */
    QemuUUID shown;
    int64_t first_read_ns; /* -1 until the guest has found the device */
    bool unread; /* since it changed */
    QEMUTimer *timer; /* for an interrupt that has to wait for the driver */
};

static CpVmgenid *device;

const CpLoadOps cp_load_vmgenid;

QemuUUID *cp_vmgenid_id(void)
{
    return device ? &device->id : NULL;
}

bool cp_vmgenid_was_given(void)
{
    return false;
}

bool cp_vmgenid_is_watched(void)
{
    return device && device->first_read_ns >= 0;
}

static void interrupt(void *opaque)
{
    CpVmgenid *s = opaque;

    if (qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) - s->first_read_ns < PROBE_NS) {
        timer_mod(s->timer, s->first_read_ns + PROBE_NS);
    } else {
        qemu_irq_pulse(s->irq);
    }
}

bool cp_vmgenid_publish(void)
{
    bool tell = cp_vmgenid_is_watched() &&
                !qemu_uuid_is_equal(&device->shown, &device->id);

    device->shown = device->id;
    if (tell) {
        device->unread = true;
        interrupt(device);
    }
    return tell;
}

void cp_vmgenid_adopt(void)
{
    device->id = device->shown;
}

/* Linux reseeds in the same interrupt handler that reads the id. */
bool cp_vmgenid_was_heard(void)
{
    return !device->unread;
}

static uint64_t read_id(void *opaque, hwaddr offset, unsigned size)
{
    CpVmgenid *s = opaque;

    if (s->first_read_ns < 0) {
        s->first_read_ns = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL);
    }
    s->unread = false;
    return offset < sizeof(s->shown.data) ? s->shown.data[offset] : 0;
}

static void write_nothing(void *opaque, hwaddr offset, uint64_t value,
                          unsigned size)
{
}

static const MemoryRegionOps register_ops = {
    .read = read_id,
    .write = write_nothing,
    .endianness = DEVICE_LITTLE_ENDIAN,
    .valid = { .min_access_size = 1, .max_access_size = 8 },
    .impl = { .min_access_size = 1, .max_access_size = 1 },
};

void cp_vmgenid_add_node(void *fdt, const char *bus, uint32_t address,
                         uint32_t irq)
{
    g_autofree char *node = g_strdup_printf("%s/vmgenid@%x", bus, address);
    int controller = fdt_node_offset_by_phandle(
        fdt, qemu_fdt_getprop_cell(fdt, bus, "interrupt-parent", NULL,
                                   &error_fatal));
    int count = ldl_be_p(fdt_getprop(fdt, controller, "#interrupt-cells",
                                     NULL));
    /* With three cells a kind comes first, and with one there is no trigger. */
    uint32_t cells[] = { 0, cpu_to_be32(irq), cpu_to_be32(EDGE_RISING) };

    qemu_fdt_add_subnode(fdt, node);
    qemu_fdt_setprop_string(fdt, node, "compatible", "microsoft,vmgenid");
    qemu_fdt_setprop_cells(fdt, node, "reg", address, sizeof(QemuUUID));
    qemu_fdt_setprop(fdt, node, "interrupts", &cells[count < ARRAY_SIZE(cells)],
                     count * sizeof(*cells));
}

static void vmgenid_reset(DeviceState *dev)
{
    CpVmgenid *s = CP_VMGENID(dev);

    s->shown = s->id;
    s->first_read_ns = -1;
    s->unread = false;
    timer_del(s->timer);
}

static void vmgenid_realize(DeviceState *dev, Error **errp)
{
    CpVmgenid *s = CP_VMGENID(dev);

    if (device) {
        error_setg(errp, "at most one vmgenid device is permitted");
        return;
    }
    device = s;
    qemu_uuid_generate(&s->id);
    s->timer = timer_new_ns(QEMU_CLOCK_VIRTUAL, interrupt, s);
    memory_region_init_io(&s->registers, OBJECT(s), &register_ops, s,
                          TYPE_CP_VMGENID, 4 * KiB);
    sysbus_init_mmio(SYS_BUS_DEVICE(s), &s->registers);
    sysbus_init_irq(SYS_BUS_DEVICE(s), &s->irq);
}

static const VMStateDescription vmstate_vmgenid = {
    .name = "vmgenid-tree",
    .version_id = 1,
    .minimum_version_id = 1,
    .fields = (const VMStateField[]) {
        VMSTATE_UINT8_ARRAY(shown.data, CpVmgenid, sizeof(QemuUUID)),
        VMSTATE_INT64(first_read_ns, CpVmgenid),
        VMSTATE_BOOL(unread, CpVmgenid),
        VMSTATE_TIMER_PTR(timer, CpVmgenid),
        VMSTATE_END_OF_LIST()
    },
};

static void vmgenid_class_init(ObjectClass *klass, void *data)
{
    DeviceClass *dc = DEVICE_CLASS(klass);

    dc->desc = "VM generation id";
    dc->realize = vmgenid_realize;
    dc->vmsd = &vmstate_vmgenid;
    device_class_set_legacy_reset(dc, vmgenid_reset);
    set_bit(DEVICE_CATEGORY_MISC, dc->categories);
}

static const TypeInfo types[] = { {
    .name = TYPE_CP_VMGENID,
    .parent = TYPE_DYNAMIC_SYS_BUS_DEVICE,
    .instance_size = sizeof(CpVmgenid),
    .class_init = vmgenid_class_init,
} };
DEFINE_TYPES(types)

/* A machine that takes some such devices has a bus to put them on. */
void cp_vmgenid_init(void)
{
    MachineClass *mc = MACHINE_GET_CLASS(current_machine);

    if (mc->allowed_dynamic_sysbus_devices) {
        machine_class_allow_dynamic_sysbus_dev(mc, TYPE_CP_VMGENID);
    }
}
