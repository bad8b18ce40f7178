/*
 * Refusing the machines whose replay would go another way than the recording
 *
 * tests/test_devices.py shows which devices belong in the list here.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/migration/devices.h"
#include "hw/qdev-core.h"
#include "qapi/error.h"
#include "qemu/timer.h"
#include "system/cpu-timers.h"
#include "system/system.h"
#include "replay.h"

static const char *const unlogged[] = {
    /* The sound that waits to be played is in no checkpoint. */
    "AC97", "ES1370", "cs4231a", "gus", "hda-audio", "sb16",
    /* Under Linux's driver, a replay of this one goes another way. */
    "megasas-base",
    /* A load clears the command register of these, which nothing heeds. */
    "pxb", "pxb-pcie",
    /* These take input that is not in the replay log. */
    "ipmi-bmc-extern", "ivshmem-common", "tpm-if", "u2f-key", "vhost-user-base",
    "vhost-user-scsi", "vhost-vdpa-device", "vhost-vsock-common",
    "virtio-input-host-device", "x-pci-proxy-dev", "xen-device", NULL
};

static bool is_unlogged(DeviceState *dev)
{
    return cp_device_is_one_of(dev, unlogged);
}

/* EHCI starts requests in the pause, where no vCPU is left to complete them. */
static bool is_disk_on_ehci(DeviceState *dev)
{
    return object_dynamic_cast(OBJECT(dev), "usb-storage-dev") &&
           object_dynamic_cast(OBJECT(dev->parent_bus->parent), "pci-ehci-usb");
}

static bool check_devices(Error **errp)
{
    g_autofree char *disk = cp_find_device(is_disk_on_ehci);
    g_autofree char *other = cp_find_device(is_unlogged);

    if (disk || other) {
        error_setg(errp, "A run with device %s%s cannot be recorded exactly; "
                   "%s, or record without --exact", disk ?: other,
                   disk ? " on EHCI" : "",
                   disk ? "put it on qemu-xhci" : "start without it");
    }
    return !disk && !other;
}

bool cp_replay_can_hotplug_vcpu(Error **errp)
{
    if (cp_replay_on) {
        error_setg(errp, "A vCPU cannot be plugged or unplugged in an exact "
                   "recording or a simulation; start with all that you need");
    }
    return !cp_replay_on;
}

bool cp_replay_check_machine(Error **errp)
{
    const char *obstacle;

    if (icount_enabled() != ICOUNT_PRECISE) {
        obstacle = "-icount shift=auto";
    } else if (rtc_clock != QEMU_CLOCK_VIRTUAL) {
        obstacle = "an RTC without clock=vm";
    } else {
        return check_devices(errp);
    }
    error_setg(errp, "A run with %s cannot be recorded exactly", obstacle);
    return false;
}
