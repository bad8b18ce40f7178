/*
 * Guest RAM: its blocks, and the log of the pages that were written
 *
 * Functions need the BQL unless they say otherwise.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_RAM_H
#define CHECKPOINT_RAM_H

#define CP_RAM_PREFIX "ram/"

/* A RAM block, which stays mapped for as long as this exists. */
typedef struct CpRamBlock {
    RAMBlock *rb;
    MemoryRegion *mr;
    char *map_name;
    uint8_t *host;
    uint64_t first; /* its first page's number among all RAM */
    uint64_t pages;
    bool sparse; /* it is shared memory, where a read allocates */
} CpRamBlock;

/* The blocks that migration would send. */
GPtrArray *cp_ram_blocks(void);
bool cp_ram_blocks_changed(GPtrArray *blocks);

bool cp_ram_log_active(void);
bool cp_ram_log_start(Error **errp);
void cp_ram_log_stop(void);

/* Fetch what the accelerator and vhost have logged. */
void cp_ram_log_sync(void);
/* Move the block's dirty bits to @bitmap; returns how many are new there. */
uint64_t cp_ram_log_take(const CpRamBlock *block, unsigned long *bitmap);
/* Put bits into the log: those of @bitmap, or all if that is NULL. */
void cp_ram_log_give(const CpRamBlock *block, const unsigned long *bitmap);
/*
 * Taken pages are logged again only once they are rearmed, so copy them after
 * that.  TCG rearms all at once, and so does a sync of KVM's dirty ring.
 */
void cp_ram_log_rearm_tcg(GPtrArray *blocks);
/* With KVM's bitmap, a page instead stays dirty until it is rearmed. */
bool cp_ram_log_rearms_by_page(void);
/* @pages ascend.  Any thread may call this and the one above. */
void cp_ram_log_rearm_kvm(const CpRamBlock *block, const uint32_t *pages,
                          size_t count);

/*
 * KVM reports all of a new memory slot as dirty, and a load makes new slots.
 * While the VM is stopped, this lets only QEMU's own writes into the log.
 */
void cp_ram_log_mute_kvm(void);
/* @blocks is NULL if no slot is new. */
void cp_ram_log_unmute_kvm(GPtrArray *blocks);
/* A load has written the page: tell displays, migration and TCG. */
void cp_ram_log_replaced(const CpRamBlock *block, uint64_t page);

#endif
