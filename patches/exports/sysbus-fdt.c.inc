/*
 * Part of hw/core/sysbus-fdt.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "checkpoint/hooks.h"

static int cp_add_vmgenid_node(SysBusDevice *sbdev, void *opaque)
{
    PlatformBusFDTData *data = opaque;

    cp_vmgenid_add_node(data->fdt, data->pbus_node_name,
                        platform_bus_get_mmio_addr(data->pbus, sbdev, 0),
                        platform_bus_get_irqn(data->pbus, sbdev, 0) +
                        data->irq_start);
    return 0;
}
