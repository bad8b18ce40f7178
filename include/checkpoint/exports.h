/*
 * What needs the private types of one of QEMU's files; see exports/
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_EXPORTS_H
#define CHECKPOINT_EXPORTS_H

struct KVMSlot;
struct NetQueue;
struct SaveVMHandlers;

/* fstat() of a "file" node; -1 for any other. */
int cp_file_node_stat(BlockDriverState *bs, struct stat *st);

/* An item's data; NULL if it is made on demand or the guest may write it. */
void *cp_fw_cfg_get(FWCfgState *s, uint16_t key, size_t *len);
/* Neither copies @data nor frees the old. */
void cp_fw_cfg_set(FWCfgState *s, uint16_t key, void *data, size_t len);

void cp_kvm_foreach_slot(void (*fn)(struct KVMSlot *slot, void *opaque),
                         void *opaque);

/* What the guest would read now; what a stopped guest will resume from. */
uint64_t cp_kvmclock_get(void);
void cp_kvmclock_set(uint64_t ns);

/* Like a purge, but the packets stay queued as far as there is room. */
void cp_net_queue_complete(struct NetQueue *queue, NetClientState *from);

typedef void CpSaveVMFunc(const char *idstr, uint32_t instance_id,
                          int version_id, const VMStateDescription *vmsd,
                          const struct SaveVMHandlers *ops, void *opaque,
                          void *data);
/* Each section of a migration stream, in order. */
void cp_savevm_foreach(CpSaveVMFunc *fn, void *data);

#endif
