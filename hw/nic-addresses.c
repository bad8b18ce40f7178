/*
 * The MAC addresses of a loaded VM
 *
 * A card's address is in its saved state and in the memory of the guest's
 * driver, so a load cannot honour another mac=.  It says so, and makes the
 * checkpoint's address the card's own.  Otherwise some models would change
 * theirs at the next reboot, and later checkpoints would describe a wrong one.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/exports.h"
#include "checkpoint/hooks.h"
#include "cp/checkpoint/engine/load.h"
#include "hw/pci/pci_device.h"
#include "net/net.h"
#include "net/util.h"
#include "qemu/error-report.h"
#include "hardware.h"

typedef struct Change {
    NICState *nic;
    MACAddr saved;
    char *warning; /* NULL unless the user has chosen the present address */
} Change;

/* The addresses that QEMU has made up, or taken from a checkpoint, as text */
static GHashTable *not_chosen;

void cp_mac_not_chosen(const uint8_t *mac)
{
    not_chosen = not_chosen ?: g_hash_table_new_full(g_str_hash, g_str_equal,
                                                     g_free, NULL);
    g_hash_table_add(not_chosen, qemu_mac_strdup_printf(mac));
}

typedef struct Search {
    DeviceState *dev;
    NICState *found;
} Search;

/* Nothing leads from a NIC to its device, but its settings lie within that. */
static void match_nic(NICState *nic, void *opaque)
{
    Search *search = opaque;

    if ((uintptr_t)nic->conf - (uintptr_t)search->dev <
        cp_object_size(OBJECT(search->dev))) {
        search->found = nic;
    }
}

/* Cards without a PCI address, or with one on several buses, go by order. */
static const char *take_saved_mac(GPtrArray *saved, const CpComponent *card)
{
    for (unsigned i = 0; i < saved->len; i++) {
        if (!g_strcmp0(cp_component_get(saved->pdata[i], "addr"),
                       cp_component_get(card, "addr"))) {
            return cp_component_get(g_ptr_array_steal_index(saved, i), "mac");
        }
    }
    return NULL;
}

/* Some cards make it from their address, and would refuse to load another. */
static void unlock_serial_number(DeviceState *dev)
{
    PCIDevice *pci = (PCIDevice *)object_dynamic_cast(OBJECT(dev),
                                                      TYPE_PCI_DEVICE);
    uint16_t at = pci && pci_is_express(pci)
                  ? pcie_find_capability(pci, PCI_EXT_CAP_ID_DSN) : 0;

    if (at) {
        pci_set_quad(pci->cmask + at + sizeof(uint32_t), 0);
    }
}

typedef struct Plan {
    GPtrArray *saved; /* the checkpoint's cards that have no match yet */
    GArray *changes;
} Plan;

static void plan_card(DeviceState *dev, const CpComponent *card, void *opaque)
{
    Plan *plan = opaque;
    const char *mac = cp_component_get(card, "mac");
    const char *saved = mac ? take_saved_mac(plan->saved, card) : NULL;
    Search search = { dev };
    Change change = {};

    if (!saved || g_str_equal(mac, saved) ||
        net_parse_macaddr(change.saved.a, saved) < 0) {
        return;
    }
    qemu_foreach_nic(match_nic, &search);
    if (!search.found) {
        return;
    }
    unlock_serial_number(dev);
    change.nic = search.found;
    if (!not_chosen || !g_hash_table_contains(not_chosen, mac)) {
        g_autofree char *kept = qemu_mac_strdup_printf(change.saved.a);

        change.warning = g_strdup_printf(
            "mac=%s of '%s' has no effect: the card keeps the checkpoint's "
            "address, %s, which the guest knows; change it in the guest, as "
            "with 'ip link set eth0 address %s'", mac,
            dev->id ?: object_get_typename(OBJECT(dev)), kept, mac);
    }
    g_array_append_val(plan->changes, change);
}

static void *addresses_check(CpLoad *load, Error **errp)
{
    g_autoptr(GPtrArray) saved = g_ptr_array_new();
    Plan plan = { saved, g_array_new(false, false, sizeof(Change)) };

    for (CpComponentList *c = load->machine->hardware; c && !load->again;
         c = c->next) {
        if (cp_component_get(c->value, "mac")) {
            g_ptr_array_add(saved, c->value);
        }
    }
    if (saved->len) {
        cp_hardware_foreach_device(plan_card, &plan);
    }
    return plan.changes;
}

static void addresses_end(void *opaque, bool loaded)
{
    g_autoptr(GArray) changes = opaque;

    for (unsigned i = 0; i < changes->len; i++) {
        Change *change = &g_array_index(changes, Change, i);
        g_autofree char *warning = change->warning;

        if (!loaded) {
            continue;
        }
        if (warning) {
            warn_report("%s", warning);
        }
        change->nic->conf->macaddr = change->saved;
        qemu_format_nic_info_str(qemu_get_queue(change->nic), change->saved.a);
        cp_mac_not_chosen(change->saved.a);
        cp_hardware_changed();
    }
}

const CpLoadOps cp_load_nic_addresses = {
    .check = addresses_check,
    .check_while_running = true,
    .end = addresses_end,
};
