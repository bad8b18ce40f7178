/*
 * The vmgenid device of this VM.  Everything needs the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_HW_VMGENID_H
#define CP_HW_VMGENID_H

#include "hw/acpi/vmgenid.h"

/* A search for them would take as long as a small rollback. */
typedef struct CpVmgenid {
    VmGenIdState *device; /* NULL unless the guest can see one */
    DeviceState *acpi; /* what sends its events; NULL if there can be none */
    bool guid_given; /* by the user */
} CpVmgenid;

extern CpVmgenid cp_vmgenid;

/* Before the machine is built. */
void cp_vmgenid_init(void);

#endif
