/*
 * The vmgenid device of this VM.  Everything needs the BQL.
 *
 * A PC has QEMU's own device, and a machine with a device tree has ours.  Each
 * emulator has one of the two.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_HW_VMGENID_H
#define CP_HW_VMGENID_H

#include "qemu/uuid.h"

/* Before the machine is built. */
void cp_vmgenid_init(void);
/* The id that the VM is to have, which no load changes; NULL without device. */
QemuUUID *cp_vmgenid_id(void);
/* Has the user chosen the first one? */
bool cp_vmgenid_was_given(void);
/* Would the guest notice a new one, as far as we can tell? */
bool cp_vmgenid_is_watched(void);

/* The rest needs the device. */

/* Give the guest that id.  If it had another, tell it; returns that. */
bool cp_vmgenid_publish(void);
/* The other way round. */
void cp_vmgenid_adopt(void);
/* Has the guest dealt with the news, or will it never? */
bool cp_vmgenid_was_heard(void);

#endif
