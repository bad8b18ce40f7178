/*
 * Device state, section by section
 *
 * All need the BQL; saving and loading, a stopped VM too.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_DEVICES_H
#define CHECKPOINT_DEVICES_H

#include "migration/vmstate.h"
#include "qapi/qapi-types-checkpoint-machine.h"

#define CP_DEVICES_MAP "devices"

/* Can all of this VM's devices be saved in one go? */
bool cp_devices_supported(Error **errp);
GBytes *cp_devices_save(CpSectionList **sections, Error **errp);
/* A shortcut that it takes. */
VMStatePutArray cp_devices_put_array;

/* Does this VM have the same devices? */
bool cp_devices_check(const CpSectionList *sections, GBytes *data,
                      Error **errp);
/* After a reset: load first the @early sections, then RAM, then the others. */
bool cp_devices_load(const CpSectionList *sections, GBytes *data, bool early,
                     Error **errp);
/* Load what was just saved into the same devices, with no reset. */
bool cp_devices_reload(const CpSectionList *sections, GBytes *data,
                       Error **errp);

typedef struct CpDevices {
    CpSectionList *sections;
    GBytes *data;
} CpDevices;

/*
 * Load with no reset what differs from @now, which was just saved.  If this
 * gives up, the devices are in any state, and need the steps above.
 */
bool cp_devices_roll_back(const CpDevices *now, const CpDevices *wanted);

#endif
