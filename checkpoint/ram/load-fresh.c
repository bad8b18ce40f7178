/*
 * Loading RAM into a VM that is in prelaunch
 *
 * This is a full load, but the pages of large blocks are moved aside and not
 * compared.  That leaves the blocks empty: for a lazy load, or for the threads
 * to decode into directly.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "exec/ram_addr.h"
#include "hw/virtio/vhost.h"
#include "qapi/error.h"
#include "system/system.h"
#include "lazy.h"
#include "load.h"

#define LARGE_PAGES (2 * UNIT_PAGES)

bool cp_ram_can_move(const CpRamBlock *ram)
{
    HostMemoryBackend *backend = cp_ram_backend(ram);

    return ram->pages >= LARGE_PAGES && ram->rb->fd < 0 &&
           !(ram->rb->flags & (RAM_SHARED | RAM_PREALLOC | RAM_RESIZEABLE)) &&
           !(backend && backend->prealloc) && !should_mlock(mlock_state) &&
           !memory_region_has_ram_discard_manager(ram->mr) &&
           !ram_block_discard_is_disabled();
}

static bool fresh_plan(RamLoad *rl, Block *block, Error **errp)
{
    cp_ram_full.plan(rl, block, &error_abort);
    if (!block->persistent && !cp_ram_on_template() &&
        cp_ram_can_move(block->ram) && cp_aside_make(block, NULL)) {
        block->method = METHOD_NONE;
    }
    return true;
}

static bool start_lazily(CpLoad *load, GPtrArray *empty, Error **errp)
{
    if (!empty->len) {
        error_setg(errp, "its RAM is shared, pinned or preallocated");
    } else if (vhost_get_max_memslots() != UINT_MAX) {
        error_setg(errp, "vhost could send what a damaged page leaves");
    } else if (!load->manifest->pin) {
        error_setg(errp, "a prune could take pages from this store meanwhile");
    } else {
        return cp_lazy_start(load, empty, errp);
    }
    return false;
}

/* The blocks are filled only now, because the reset writes to them too. */
static void fill(RamLoad *rl)
{
    g_autoptr(GPtrArray) empty = cp_ram_blocks();
    g_autoptr(Error) reason = NULL;
    CpLoadInfo *info = rl->load->info;

    for (int i = rl->ram->len - 1; i >= 0; i--) {
        Block *block = &rl->blocks[i];

        if (block->aside) {
            madvise(block->ram->host, block->root.size, MADV_DONTNEED);
        } else {
            g_ptr_array_remove_index(empty, i);
        }
    }
    info->lazy = !info->reason && start_lazily(rl->load, empty, &reason);
    if (reason) {
        info->reason = g_strdup(error_get_pretty(reason));
    }
}

static void fresh_repair(RamLoad *rl)
{
    CpLoad *load = rl->load;

    if (!load->reverting) {
        fill(rl);
    }
    FOR_EACH_BLOCK(block, rl) {
        if (block->aside) {
            block->method = load->info->lazy || load->reverting ? METHOD_NONE
                                                                : METHOD_FILL;
        }
    }
}

static void fresh_revert(RamLoad *rl)
{
    if (rl->load->info->lazy) {
        cp_lazy_cancel();
    }
    FOR_EACH_BLOCK(block, rl) {
        if (block->aside) {
            madvise(block->ram->host, block->root.size, MADV_DONTNEED);
            cp_aside_put_back(block);
        }
    }
}

static void fresh_end(RamLoad *rl, bool loaded)
{
    FOR_EACH_BLOCK(block, rl) {
        cp_aside_drop(block);
    }
    cp_ram_full.end(rl, loaded);
}

const RamStrategy cp_ram_fresh = {
    .plan = fresh_plan,
    .write = cp_ram_write_blocks,
    .repair = fresh_repair,
    .revert = fresh_revert,
    .end = fresh_end,
};
