/*
 * Rolling RAM back: only the dirty pages, and those in which the base differs
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/accel/kvm/slots.h"
#include "qapi/error.h"
#include "qemu/bitmap.h"
#include "capture.h"
#include "load.h"

#define CACHED_PAGES (4 * CP_FEW_PAGES)

static bool rollback_plan(RamLoad *rl, Block *block, Error **errp)
{
    CpLoad *load = rl->load;

    block->method = METHOD_COMPARE_WANTED;
    block->changed = load->again ? bitmap_new(block->ram->pages) : NULL;
    if (ROUND_UP(block->old_size, CP_BLOCK_SIZE) != block->root.size) {
        bitmap_fill(block->wanted, block->ram->pages);
    }
    return cp_ram_diff(load->store, load->base ?: load->ram_base,
                       load->manifest, block->ram, block->wanted, errp);
}

/* The page of the checkpoint, which may be in @buf; or NULL. */
static const void *read_page(CpStaging *cache, const CpLoad *load, Block *block,
                             CpMap *map, uint64_t page, void *buf, Error **errp)
{
    uint64_t number = block->ram->first + page;
    const void *copy = cp_staging_get(cache, number) ?:
                       cp_ram_staged_copy(load->manifest, number);
    void *place;

    if (copy || !cp_map_read(map, page, 1, buf, errp)) {
        return copy;
    }
    if (cp_staging_count(cache) == CACHED_PAGES) {
        cp_staging_clear(cache, CACHED_PAGES);
    }
    place = cp_staging_place(cache, number);
    return place ? memcpy(place, buf, CP_BLOCK_SIZE) : buf;
}

static bool rollback_write(RamLoad *rl, Error **errp)
{
    /* Pages of the checkpoint that a guest goes back to again and again */
    CpStaging *cache = cp_session_get("decoded") ?:
                       cp_session_set("decoded", cp_staging_new(),
                                      (GDestroyNotify)cp_staging_free);
    CpLoad *load = rl->load;
    uint8_t buf[CP_BLOCK_SIZE];

    if (!load->again) {
        cp_staging_clear(cache, CP_FEW_PAGES);
    }
    /* A few pages of the base itself are likely at hand, and need no thread. */
    if (load->base->id != load->manifest->id || rl->wanted > CP_FEW_PAGES) {
        return cp_ram_write_blocks(rl, errp);
    }
    FOR_EACH_BLOCK(b, rl) {
        g_autoptr(CpMap) map = cp_map_open(load->store, b->root);
        uint64_t pages = b->ram->pages;

        cp_staging_set_limit(cache, b->ram->first + pages);
        for (uint64_t page = find_first_bit(b->wanted, pages); page < pages;
             page = find_next_bit(b->wanted, pages, page + 1)) {
            const void *data = read_page(cache, load, b, map, page, buf, errp);

            if (!data || !cp_ram_write_page(rl->loaders, b, page, data)) {
                error_propagate(errp, g_steal_pointer(&rl->loaders[0].err));
                return false;
            }
        }
    }
    return true;
}

/* Tell the other clients of the dirty log, and have KVM watch pages again. */
static void announce(Block *block, bool rearm)
{
    uint64_t pages = MIN(block->ram->pages, block->root.size / CP_BLOCK_SIZE);
    g_autoptr(GArray) cold = g_array_new(false, false, sizeof(uint32_t));

    if (block->overwritten) {
        bitmap_or(block->wanted, block->wanted, block->overwritten, pages);
    }
    for (uint32_t page = find_first_bit(block->wanted, pages); page < pages;
         page = find_next_bit(block->wanted, pages, page + 1)) {
        cp_ram_log_replaced(block->ram, page);
        /* A guest that loops will write the same pages again. */
        if (rearm && !(block->changed && test_bit(page, block->changed))) {
            g_array_append_val(cold, page);
        }
    }
    cp_kvm_rearm(block->ram->first, (uint32_t *)cold->data, cold->len);
}

static void rollback_end(RamLoad *rl, bool loaded)
{
    CpLoadInfo *info = rl->load->info;

    FOR_EACH_BLOCK(block, rl) {
        /* After a reset, cp_ram_log_unmute_kvm() has rearmed all pages. */
        if (block->wanted) {
            announce(block, !info->reset);
        }
    }
    info->has_pages = true;
    info->pages = rl->wanted;
}

const RamStrategy cp_ram_rollback = {
    .plan = rollback_plan,
    .write = rollback_write,
    .end = rollback_end,
};

const RamStrategy cp_ram_onward = {
    .plan = rollback_plan,
    .write = cp_ram_write_blocks,
    .end = rollback_end,
};
