/*
 * KVM's memory slots and their dirty log; the only way to QEMU's KVMSlot
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_ACCEL_KVM_SLOTS_H
#define CP_ACCEL_KVM_SLOTS_H

/* Does a page stay dirty and writable until cp_kvm_rearm() protects it? */
bool cp_kvm_rearms_by_page(void);
/*
 * If so, write-protect the ascending @pages again, which count from page @first
 * of all RAM.  Any thread may call this and the one above.
 */
void cp_kvm_rearm(uint64_t first, const uint32_t *pages, size_t count);
/* Add an unused slot at @lowest or above, and delete it.  0 or -errno. */
int cp_kvm_add_and_delete_slot(uint64_t lowest);

#endif
