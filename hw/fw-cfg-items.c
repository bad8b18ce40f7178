/*
 * The kernel, initrd and command line that fw_cfg offers to the firmware
 *
 * Migration leaves them out.  But a checkpoint from before the firmware has
 * read them, or a guest that reboots, must find those of the checkpoint and
 * not whatever the loading process was given.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/exports.h"
#include "cp/checkpoint/engine/capture.h"
#include "cp/checkpoint/engine/load.h"
#include "cp/checkpoint/ram/common.h"
#include "hw/nvram/fw_cfg.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "system/system.h"
#include "hardware.h"

static const struct {
    uint16_t key;
    const char *map_name;
} items[] = {
    { FW_CFG_KERNEL_DATA, "boot/kernel" },
    { FW_CFG_KERNEL_ADDR, "boot/kernel-addr" },
    { FW_CFG_KERNEL_SIZE, "boot/kernel-size" },
    { FW_CFG_KERNEL_ENTRY, "boot/kernel-entry" },
    { FW_CFG_SETUP_DATA, "boot/setup" },
    { FW_CFG_SETUP_ADDR, "boot/setup-addr" },
    { FW_CFG_SETUP_SIZE, "boot/setup-size" },
    { FW_CFG_INITRD_DATA, "boot/initrd" },
    { FW_CFG_INITRD_ADDR, "boot/initrd-addr" },
    { FW_CFG_INITRD_SIZE, "boot/initrd-size" },
    { FW_CFG_CMDLINE_DATA, "boot/cmdline" },
    { FW_CFG_CMDLINE_ADDR, "boot/cmdline-addr" },
    { FW_CFG_CMDLINE_SIZE, "boot/cmdline-size" },
    { FW_CFG_UUID, "boot/uuid" },
    { FW_CFG_BOOT_MENU, "boot/menu" },
};

#define ITEMS ARRAY_SIZE(items)

typedef struct ItemsLoad {
    GBytes *others[ITEMS]; /* the checkpoint's, or once applied the VM's */
    bool applied;
} ItemsLoad;

/* The data of each item in fw_cfg, or NULL.  Only a load changes it. */
static GBytes *current[ITEMS];
static FWCfgState *fw_cfg;

static bool have_fw_cfg(void)
{
    if (fw_cfg) {
        return true;
    }
    fw_cfg = fw_cfg_find();
    for (int i = 0; fw_cfg && i < ITEMS; i++) {
        size_t size;
        void *data = cp_fw_cfg_get(fw_cfg, items[i].key, &size);

        current[i] = data ? g_bytes_new_static(data, size) : NULL;
    }
    return fw_cfg;
}

/* An item that the origin has need not be stored again. */
static void *items_prepare(CpCapture *cap, Error **errp)
{
    for (int i = 0; have_fw_cfg() && i < ITEMS; i++) {
        const char *name = items[i].map_name;
        const CpMapRoot *map = current[i]
            ? cp_capture_origin(cap, name, g_bytes_get_size(current[i])) : NULL;

        if (map) {
            cp_writer_map(cap->writer, name, *map);
        } else if (current[i]) {
            cp_capture_put_blob(cap, name, g_bytes_ref(current[i]));
        }
    }
    return cap;
}

const CpCaptureOps cp_capture_fw_cfg_items = { .prepare = items_prepare };

static void items_end(void *opaque, bool loaded)
{
    ItemsLoad *il = opaque;

    for (int i = 0; i < ITEMS; i++) {
        g_bytes_unref(il->others[i]);
    }
    g_free(il);
}

static bool boots_from_rom(void)
{
    for (int i = 0; i < nb_option_roms; i++) {
        if (option_rom[i].bootindex == 0) {
            return true;
        }
    }
    return false;
}

static bool booted_from_rom(const CpMachine *machine)
{
    for (CpComponentList *c = machine->hardware; c; c = c->next) {
        if (c->value->kind == CP_COMPONENT_KIND_ROM &&
            !g_strcmp0(cp_component_get(c->value, "bootindex"), "0")) {
            return true;
        }
    }
    return false;
}

static void *items_check(CpLoad *load, Error **errp)
{
    ItemsLoad *il = g_new0(ItemsLoad, 1);

    for (int i = 0; have_fw_cfg() && i < ITEMS; i++) {
        if (!cp_manifest_map(load->manifest, items[i].map_name, NULL)) {
            continue;
        }
        if (current[i] && cp_load_unchanged(load, items[i].map_name)) {
            il->others[i] = g_bytes_ref(current[i]);
            continue;
        }
        il->others[i] = cp_common_blob(load, items[i].map_name, UINT32_MAX - 1,
                                       errp);
        if (!il->others[i]) {
            items_end(il, false);
            return NULL;
        }
        /* -kernel may also add the option ROM that reads these items. */
        if (items[i].key == FW_CFG_KERNEL_SIZE &&
            booted_from_rom(load->machine) && !boots_from_rom()) {
            warn_report("The checkpoint's VM was started with -kernel; without "
                        "that option, this one cannot boot it again");
        }
    }
    return il;
}

static bool items_swap(void *opaque, Error **errp)
{
    ItemsLoad *il = opaque;

    for (int i = 0; fw_cfg && i < ITEMS; i++) {
        GBytes *next = il->others[i];
        size_t size = 0;
        const void *data = next ? g_bytes_get_data(next, &size) : NULL;

        cp_fw_cfg_set(fw_cfg, items[i].key, (void *)data, size);
        il->others[i] = current[i];
        current[i] = next;
    }
    il->applied = !il->applied;
    return true;
}

static void items_revert(void *opaque)
{
    ItemsLoad *il = opaque;

    if (il->applied) {
        items_swap(il, &error_abort);
    }
}

const CpLoadOps cp_load_fw_cfg_items = {
    .check = items_check,
    .apply = items_swap,
    .revert = items_revert,
    .end = items_end,
};
