/*
 * Describing the hardware, so that it can be built again.  Needs the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_HW_HARDWARE_H
#define CP_HW_HARDWARE_H

#include "qapi/qapi-types-checkpoint-machine.h"

void cp_hardware_init(void);
CpComponentList *cp_hardware_describe(void);
/* A device's property has changed since it was last described. */
void cp_hardware_changed(void);

/* Does the board have the settings that a load cannot change? */
bool cp_hardware_check_board(const CpMachine *machine, Error **errp);

/* In the order of the description */
typedef void CpDeviceFunc(DeviceState *dev, const CpComponent *component,
                          void *opaque);
void cp_hardware_foreach_device(CpDeviceFunc *fn, void *opaque);

/* NULL if @component has no such property. */
const char *cp_component_get(const CpComponent *component, const char *key);

#endif
