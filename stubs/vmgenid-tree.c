/*
 * For the targets whose vmgenid is in no device tree
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "stub.h"

STUB(void cp_vmgenid_add_node(void *fdt, const char *bus, uint32_t address,
                              uint32_t irq))
STUB(void cp_vmgenid_add_aml(struct Aml *scope, DeviceState *bus, uint64_t base,
                             uint32_t first_irq))
