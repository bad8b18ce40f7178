/*
 * Our client of QEMU's dirty log
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "exec/exec-all.h"
#include "exec/memory.h"
#include "exec/ram_addr.h"
#include "qemu/cutils.h"
#include "system/replay.h"
#include "system/runstate.h"
#include "system/tcg.h"
#include "origin.h"

/* The log is mostly zeros, and is skipped in runs of this many words. */
#define SCAN_WORDS 256

/* global_dirty_tracking lags: QEMU puts off a stop until the VM resumes. */
static unsigned users;

bool cp_ram_log_start(CpLogUser user, Error **errp)
{
    if (users || memory_global_dirty_log_start(GLOBAL_DIRTY_CHECKPOINT, errp)) {
        users |= user;
    }
    return users;
}

void cp_ram_log_stop(CpLogUser user)
{
    bool last = users == user;

    users &= ~user;
    if (last) {
        memory_global_dirty_log_stop(GLOBAL_DIRTY_CHECKPOINT);
    }
}

void cp_ram_log_sync(void)
{
    memory_global_dirty_log_sync(!runstate_is_running());
}

/* The word of the log that starts at page @word * BITS_PER_LONG of @block. */
static unsigned long *log_word(const CpRamBlock *block, uint64_t word)
{
    DirtyMemoryBlocks *log =
        qatomic_rcu_read(&ram_list.dirty_memory[DIRTY_MEMORY_CHECKPOINT]);
    uint64_t page = block->first + word * BITS_PER_LONG;

    return &log->blocks[page / DIRTY_MEMORY_BLOCK_SIZE]
                       [BIT_WORD(page % DIRTY_MEMORY_BLOCK_SIZE)];
}

uint64_t cp_ram_log_take(const CpRamBlock *block, unsigned long *bitmap)
{
    const uint64_t part = BITS_TO_LONGS(DIRTY_MEMORY_BLOCK_SIZE);
    uint64_t words = BITS_TO_LONGS(block->pages);
    uint64_t count = 0;

    cp_ram_origin_forget();
    RCU_READ_LOCK_GUARD();
    for (uint64_t at = 0, n; at < words; at += n) {
        unsigned long *log = log_word(block, at);

        n = MIN(MIN(words - at, SCAN_WORDS),
                part - (BIT_WORD(block->first) + at) % part);
        if (buffer_is_zero(log, n * sizeof(*log))) {
            continue;
        }
        for (uint64_t i = at; i < at + n; i++, log++) {
            if (qatomic_read(log)) {
                unsigned long mask = i + 1 < words
                                     ? ~0UL
                                     : BITMAP_LAST_WORD_MASK(block->pages);
                unsigned long taken = qatomic_fetch_and(log, ~mask) & mask;

                count += ctpopl(taken & ~bitmap[i]);
                bitmap[i] |= taken;
            }
        }
    }
    return count;
}

unsigned long cp_ram_log_peek(const CpRamBlock *block, uint64_t word)
{
    return qatomic_read(log_word(block, word));
}

void cp_ram_log_give(const CpRamBlock *block, const unsigned long *bitmap)
{
    RCU_READ_LOCK_GUARD();
    for (uint64_t i = 0; i < BITS_TO_LONGS(block->pages); i++) {
        if (!bitmap || bitmap[i]) {
            qatomic_or(log_word(block, i), bitmap ? bitmap[i] : ~0UL);
        }
    }
}

void cp_ram_log_mark(ram_addr_t addr, uint64_t size)
{
    cpu_physical_memory_set_dirty_range(addr, size,
                                        1 << DIRTY_MEMORY_CHECKPOINT);
}

/* Wait until every vCPU has left the translated code that it is in. */
static void tcg_barrier(void)
{
    /* Under record/replay they never run beside the main loop. */
    if (runstate_is_running() && replay_mode == REPLAY_MODE_NONE) {
        memory_global_after_dirty_log_sync();
    }
}

void cp_ram_log_rearm_tcg(GPtrArray *blocks)
{
    if (!tcg_enabled()) {
        return;
    }
    /* A vCPU that saw a page as dirty may be about to clear TLB_NOTDIRTY. */
    tcg_barrier();
    FOR_EACH_POINTER(CpRamBlock, block, blocks) {
        cpu_physical_memory_dirty_bits_cleared(block->rb->offset,
                                               block->rb->used_length);
    }
    /* One that has passed the TLB check may be about to store. */
    tcg_barrier();
}

void cp_ram_log_mute_kvm(void)
{
    ram_list.checkpoint_skips_log = true;
}

void cp_ram_log_unmute_kvm(GPtrArray *blocks)
{
    if (users && blocks) {
        cp_ram_log_sync();
        FOR_EACH_POINTER(CpRamBlock, block, blocks) {
            memory_region_clear_dirty_bitmap(block->mr, 0,
                                             block->pages * CP_BLOCK_SIZE);
        }
    }
    ram_list.checkpoint_skips_log = false;
}

void cp_ram_log_replaced(const CpRamBlock *block, uint64_t page)
{
    ram_addr_t addr = (block->first + page) * CP_BLOCK_SIZE;

    if (tcg_enabled() &&
        !cpu_physical_memory_get_dirty_flag(addr, DIRTY_MEMORY_CODE)) {
        tb_invalidate_phys_range(addr, addr + CP_BLOCK_SIZE - 1);
    }
    cpu_physical_memory_set_dirty_range(addr, CP_BLOCK_SIZE,
                                        1 << DIRTY_MEMORY_VGA |
                                        1 << DIRTY_MEMORY_MIGRATION);
}

void cp_ram_mark_host(void *host, size_t size)
{
    ram_addr_t addr = host && users ? qemu_ram_addr_from_host(host)
                                    : RAM_ADDR_INVALID;

    if (addr != RAM_ADDR_INVALID) {
        cp_ram_log_mark(addr, size);
    }
}
