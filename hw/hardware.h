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

#endif
