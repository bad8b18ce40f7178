/*
 * Saving the devices where the recording has not
 *
 * A device may prepare itself for a save: e1000 completes its negotiation, IDE
 * plans to retry a command, EHCI rounds its frame index.  All of them do that
 * in plain fields of their own structure, so copying it back undoes it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/exports.h"
#include "cp/target/target.h"
#include "hw/qdev-core.h"
#include "internal.h"

typedef struct Copy {
    void *fields; /* those behind DeviceState */
    size_t size;
    void *saved;
} Copy;

static int copy_device(DeviceState *dev, void *copies)
{
    Copy copy = {
        .fields = dev + 1,
        .size = cp_object_size(OBJECT(dev)) - sizeof(*dev),
    };

    copy.saved = g_memdup2(copy.fields, copy.size);
    g_array_append_val(copies, copy);
    return 0;
}

void cp_devices_clear(CpDevices *devices)
{
    g_clear_pointer(&devices->sections, qapi_free_CpSectionList);
    g_clear_pointer(&devices->data, g_bytes_unref);
}

bool cp_devices_peek(CpDevices *devices)
{
    g_autoptr(GArray) copies = g_array_new(false, false, sizeof(Copy));
    g_autoptr(GBytes) vcpus = cp_cpu_copy();
    RunState state = runstate_get();

    cp_devices_clear(devices);
    qbus_walk_children(sysbus_get_default(), copy_device, NULL, NULL, NULL,
                       copies);
    /* SCSI insists on that.  No vCPU runs, as we have the replay lock. */
    cp_runstate_force(RUN_STATE_SAVE_VM);
    devices->data = cp_devices_save(&devices->sections, NULL);
    cp_runstate_force(state);
    FOR_EACH_ELEMENT(Copy, copy, copies) {
        /* Most are left alone, since other threads may use their locks. */
        if (copy->size && memcmp(copy->fields, copy->saved, copy->size)) {
            memcpy(copy->fields, copy->saved, copy->size);
        }
        g_free(copy->saved);
    }
    cp_cpu_put_back(vcpus);
    return devices->data;
}
