/*
 * Guest RAM: its blocks, and the dirty log of the pages that were written
 *
 * This is the only way to QEMU's ram_list.  Functions need the BQL unless they
 * say otherwise.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_RAM_RAM_H
#define CP_RAM_RAM_H

#include "cp/checkpoint/format/format.h"
#include "exec/cpu-common.h"
#include "system/hostmem.h"

/* A huge page, which is what each thread of a load takes at a time. */
#define UNIT_PAGES 512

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
/* NULL if the block is a device's own. */
HostMemoryBackend *cp_ram_backend(const CpRamBlock *block);
/* It changes whenever a block comes or goes. */
uint32_t cp_ram_generation(void);
/* All pages, even of a block that grows, have numbers below this. */
uint64_t cp_ram_page_limit(void);
/* Among all RAM; RAM_ADDR_INVALID unless the whole range is main memory. */
ram_addr_t cp_ram_locate(hwaddr address, hwaddr size);
/* A reset unplugs the memory of virtio-mem, and so empties it. */
bool cp_ram_survives_reset(hwaddr address);
/* Set in @pages where two checkpoints differ; @to must have the block. */
bool cp_ram_diff(CpStore *store, const CpManifest *from, const CpManifest *to,
                 const CpRamBlock *block, unsigned long *pages, Error **errp);

/* The last hole that cp_ram_peek() has found.  It starts as zeros. */
typedef struct CpHole {
    const CpRamBlock *block;
    uint64_t start, end;
} CpHole;

/*
 * The page's contents, without making the host allocate it.  Any thread may
 * call this.  What is written to @hole after it was found goes unseen.
 */
const void *cp_ram_peek(const CpRamBlock *block, uint64_t page, CpHole *hole);

/* The dirty log is on for as long as any of these wants it. */
typedef enum CpLogUser {
    CP_LOG_SESSION = 1,
    CP_LOG_LOAD = 2,
    CP_LOG_ORIGIN = 4,
    CP_LOG_REPLAY = 8,
} CpLogUser;

bool cp_ram_log_start(CpLogUser user, Error **errp);
void cp_ram_log_stop(CpLogUser user);

/* Fetch what the accelerator and vhost have logged. */
void cp_ram_log_sync(void);
/* Move the block's dirty bits to @bitmap; returns how many are new there. */
uint64_t cp_ram_log_take(const CpRamBlock *block, unsigned long *bitmap);
/* A word of the block's bits, which stay dirty.  Needs the RCU read lock. */
unsigned long cp_ram_log_peek(const CpRamBlock *block, uint64_t word);
/* Make pages dirty: those of @bitmap, or all if that is NULL. */
void cp_ram_log_give(const CpRamBlock *block, const unsigned long *bitmap);
void cp_ram_log_mark(ram_addr_t addr, uint64_t size);
/*
 * Taken pages are logged again only once they are rearmed, so copy them after
 * that.  TCG rearms all at once, and so does a sync of KVM's dirty ring; for
 * KVM's bitmap, see cp_kvm_rearm().
 */
void cp_ram_log_rearm_tcg(GPtrArray *blocks);

/*
 * KVM reports all of a new memory slot as dirty, and a load makes new slots.
 * While the VM is stopped, this lets only QEMU's own writes into the dirty log.
 */
void cp_ram_log_mute_kvm(void);
/* @blocks is NULL if no slot is new. */
void cp_ram_log_unmute_kvm(GPtrArray *blocks);
/* A load has written the page: tell displays, migration and TCG. */
void cp_ram_log_replaced(const CpRamBlock *block, uint64_t page);

#endif
