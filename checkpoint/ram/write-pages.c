/*
 * Putting a checkpoint's pages into RAM
 *
 * Several threads read them, and hand them to cp_ram_write_page().
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/worker.h"
#include "exec/ram_addr.h"
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "load.h"

/* Leaves the pages of zeros unmapped. */
static bool fill_unit(Loader *loader, Block *block, CpMap *map, uint64_t page)
{
    uint64_t count = MIN(UNIT_PAGES, block->ram->pages - page);
    CpRef refs[UNIT_PAGES];

    return cp_map_refs(map, page, count, refs, &loader->err) &&
           cp_store_read_sparse(loader->rl->load->store, refs, count,
                                block->ram->host + page * CP_BLOCK_SIZE,
                                &loader->err);
}

static bool load_unit(Loader *loader, Block *block, CpMap *map, uint64_t first,
                      uint8_t *buf)
{
    uint64_t count = MIN(UNIT_PAGES, block->ram->pages - first);
    CpRef refs[UNIT_PAGES];
    bool touched = (block->ram->rb->flags & RAM_READONLY) ||
                   cp_ram_on_template();

    if (!cp_map_refs(map, first, count, refs, &loader->err)) {
        return false;
    }
    for (uint64_t i = 0; i < count; i++) {
        /* Write first: a read would map the zero page, and no huge page. */
        if (refs[i] != CP_REF_ZERO && !touched) {
            qatomic_or(block->ram->host + (first + i) * CP_BLOCK_SIZE, 0);
            touched = true;
        }
    }

    for (uint64_t at = 0; at < count; at += BATCH_PAGES) {
        uint64_t n = MIN(BATCH_PAGES, count - at);

        if (!buffer_is_zero(&refs[at], n * sizeof(CpRef)) &&
            !cp_store_read_blocks(loader->rl->load->store, &refs[at], n, buf,
                                  &loader->err)) {
            return false;
        }
        for (uint64_t i = 0; i < n; i++) {
            const void *data = refs[at + i] ? buf + i * CP_BLOCK_SIZE : NULL;

            if (!cp_ram_write_page(loader, block, first + at + i, data)) {
                return false;
            }
        }
    }
    return true;
}

/* Scattered pages that were stored together are read together. */
static bool load_chosen(Loader *loader, Block *block, CpMap *map,
                        uint64_t first, uint64_t end, uint8_t *buf)
{
    const unsigned long *chosen = block->method == METHOD_REPAIR
                                  ? block->overwritten : block->wanted;
    uint64_t page = find_next_bit(chosen, end, first);

    while (page < end) {
        uint64_t pages[BATCH_PAGES], run;
        CpRef refs[BATCH_PAGES];
        int count;

        for (count = 0; count < BATCH_PAGES && page < end; count++) {
            if (!cp_map_lookup(map, page, &refs[count], &run, &loader->err)) {
                return false;
            }
            pages[count] = page;
            page = find_next_bit(chosen, end, page + 1);
        }
        if (!cp_store_read_blocks(loader->rl->load->store, refs, count, buf,
                                  &loader->err)) {
            return false;
        }
        for (int i = 0; i < count; i++) {
            if (!cp_ram_write_page(loader, block, pages[i],
                                   buf + i * CP_BLOCK_SIZE)) {
                return false;
            }
        }
    }
    return true;
}

/* Where few pages are wanted, a unit is large enough to fill a batch. */
static uint64_t unit_pages(const RamLoad *rl, const Block *block)
{
    return block->method == METHOD_COMPARE_WANTED
           ? MAX(UNIT_PAGES,
                 block->ram->pages * BATCH_PAGES / MAX(rl->wanted, 1))
           : UNIT_PAGES;
}

static void *loader_thread(void *opaque)
{
    Loader *loader = opaque;
    RamLoad *rl = loader->rl;
    g_autofree uint8_t *buf = g_malloc(BATCH_PAGES * CP_BLOCK_SIZE);

    loader->hole = (CpHole) {};
    FOR_EACH_BLOCK(block, rl) {
        g_autoptr(CpMap) map = cp_map_open(rl->load->store, block->root);
        uint64_t unit = unit_pages(rl, block);

        while (block->method != METHOD_NONE && !qatomic_read(&rl->failed)) {
            uint64_t first = qatomic_fetch_inc(&block->next_unit) * unit;
            uint64_t end = MIN(first + unit, block->ram->pages);
            bool ok;

            if (first >= block->ram->pages) {
                break;
            }
            if (block->method == METHOD_FILL) {
                ok = fill_unit(loader, block, map, first);
            } else if (block->method == METHOD_TEMPLATE) {
                ok = cp_template_fill(loader, block, map, first, end, buf);
            } else if (block->method == METHOD_COMPARE_ALL) {
                ok = load_unit(loader, block, map, first, buf);
            } else {
                ok = load_chosen(loader, block, map, first, end, buf);
            }
            if (!ok) {
                qatomic_set(&rl->failed, true);
            }
        }
    }
    return NULL;
}

bool cp_ram_write_blocks(RamLoad *rl, Error **errp)
{
    int threads = 1 + cp_room_threads(rl->threads - 1);
    Error *err = NULL;

    rl->failed = false;
    FOR_EACH_BLOCK(block, rl) {
        block->next_unit = 0;
    }
    for (int i = 1; i < threads; i++) {
        qemu_thread_create(&rl->loaders[i].thread, "cp-load", loader_thread,
                           &rl->loaders[i], QEMU_THREAD_JOINABLE);
    }
    loader_thread(&rl->loaders[0]);
    for (int i = 0; i < threads; i++) {
        if (i) {
            qemu_thread_join(&rl->loaders[i].thread);
        }
        error_propagate(&err, g_steal_pointer(&rl->loaders[i].err));
    }
    error_propagate(errp, err);
    return !err;
}
