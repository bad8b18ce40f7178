/*
 * Device state, section by section
 *
 * Everything needs the BQL.  Saving and loading also need a stopped VM.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_MIGRATION_DEVICES_H
#define CP_MIGRATION_DEVICES_H

#include "migration/register.h"
#include "migration/savevm.h"
#include "migration/vmstate.h"
#include "qapi/qapi-types-checkpoint-machine.h"

GBytes *cp_devices_save(CpSectionList **sections, Error **errp);
/* Load what was just saved again, into the devices that need no reset for it */
bool cp_devices_reload(const CpSectionList *sections, GBytes *data,
                       Error **errp);

typedef struct CpDevices {
    CpSectionList *sections;
    GBytes *data;
} CpDevices;

/*
 * Load with no reset what differs from @now, which was just saved.  If this
 * gives up, the devices are in any state, and need a reset and a whole load.
 */
bool cp_devices_roll_back(const CpDevices *now, const CpDevices *wanted);
/* That load, of what this process saved: what goes before RAM, or the rest. */
bool cp_devices_load_own(const CpDevices *wanted, bool early, Error **errp);

/*
 * Find a realized device that passes @test.  Returns, for a message, the driver
 * and id of the outermost device that contains it; or NULL if there is none.
 * That NULL is cached for @test until another device is added.
 */
char *cp_find_device(bool (*test)(DeviceState *dev));
bool cp_device_is_one_of(DeviceState *dev, const char *const *types);

/* The rest is for the files of this folder. */

typedef struct Section {
    const char *name;
    uint32_t instance;
    int version;
    const VMStateDescription *vmsd; /* NULL if it has @ops instead */
    const SaveVMHandlers *ops;
    void *opaque;
} Section;

/* This VM's sections, in the order of loading. */
GArray *cp_sections_list(void);
/* Is this the state of a back end, which another VM need not have? */
bool cp_section_is_optional(const char *name);
bool cp_section_is_virtio(const Section *s);
/* Would a save of the section now give just these bytes? */
bool cp_section_saves_as(const Section *s, const void *data, size_t size);
bool cp_section_load(const Section *s, const CpSection *saved, const void *data,
                     Error **errp);

VMStatePutArray cp_devices_put_array;
VMStateGetArray cp_devices_get_array;
/* Fail if migration has a blocker that applies to checkpoints too. */
bool cp_blockers_check(Error **errp);

#endif
