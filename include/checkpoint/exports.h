/*
 * What needs the private state of one of QEMU's files; see patches/exports/
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_EXPORTS_H
#define CHECKPOINT_EXPORTS_H

#include "system/runstate.h"

struct KVMSlot;
struct NetQueue;
struct SaveVMHandlers;

/* That of the structure that @obj is the start of. */
size_t cp_object_size(Object *obj);

void cp_node_swap_names(BlockDriverState *a, BlockDriverState *b);
/* This takes effect when the permissions of @bs are next updated. */
void cp_node_set_force_share(BlockDriverState *bs, bool force_share);
/* fstat() of a "file" node; -1 for any other. */
int cp_file_node_stat(BlockDriverState *bs, struct stat *st);

/* An item's data; NULL if it is made on demand or the guest may write it. */
void *cp_fw_cfg_get(FWCfgState *s, uint16_t key, size_t *len);
/* Neither copies @data nor frees the old. */
void cp_fw_cfg_set(FWCfgState *s, uint16_t key, void *data, size_t len);
/* The files after that at @index move up. */
void cp_fw_cfg_remove(FWCfgState *s, int index);

void cp_kvm_foreach_slot(void (*fn)(struct KVMSlot *slot, void *opaque),
                         void *opaque);

/* For a vCPU that has not run.  Returns 0 or -errno. */
int cp_kvm_rebuild_cpuid(CPUState *cs);

/* What the guest would read now; what a stopped guest will resume from. */
uint64_t cp_kvmclock_get(void);
void cp_kvmclock_set(uint64_t ns);

/* Like a purge, but the packets stay queued as far as there is room. */
void cp_net_queue_complete(struct NetQueue *queue, NetClientState *from);

/* TCG's TLB for one MMU mode; these may be called while it is being filled. */
size_t cp_tcg_tlb_size(CPUState *cpu, int mmu_idx);
/* Drop the entries, but remember where large pages were. */
void cp_tcg_tlb_empty(CPUState *cpu, int mmu_idx);
/* Double the size, and keep the entries. */
void cp_tcg_tlb_grow(CPUState *cpu, int mmu_idx);
/* Addresses may have been remapped, in the MMU modes of the bitmap @idxmap. */
void cp_tcg_expire_jmp_cache(CPUState *cpu, uint16_t idxmap);

/* The variables through which others ask something of the main loop */
typedef struct CpMainLoopRequests {
    ShutdownCause *reset;
    ShutdownCause *shutdown;
    int *signal;
    int *suspend;
    int *debug;
    WakeupReason *wakeup;
    RunState *stop;
} CpMainLoopRequests;

extern const CpMainLoopRequests cp_main_loop_requests;

/* For a stopped VM: go to @state, whatever the table of transitions says. */
void cp_runstate_force(RunState state);

typedef void CpSaveVMFunc(const char *idstr, uint32_t instance_id,
                          int version_id, const VMStateDescription *vmsd,
                          const struct SaveVMHandlers *ops, void *opaque,
                          void *data);
/* Each section of a migration stream, in order. */
void cp_savevm_foreach(CpSaveVMFunc *fn, void *data);

#endif
