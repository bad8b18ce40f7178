/*
 * The blocks of guest RAM, and finding pages in them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "exec/address-spaces.h"
#include "exec/ram_addr.h"
#include "qapi/error.h"
#include "qemu/mmap-alloc.h"
#include "ram.h"

static void block_free(void *opaque)
{
    CpRamBlock *block = opaque;

    memory_region_unref(block->mr);
    g_free(block->map_name);
    g_free(block);
}

GPtrArray *cp_ram_blocks(void)
{
    GPtrArray *blocks = g_ptr_array_new_with_free_func(block_free);
    RAMBlock *rb;

    RCU_READ_LOCK_GUARD();
    RAMBLOCK_FOREACH(rb) {
        CpRamBlock *block;

        if (!qemu_ram_is_migratable(rb)) {
            continue;
        }
        block = g_new(CpRamBlock, 1);
        *block = (CpRamBlock) {
            .rb = rb,
            .mr = rb->mr,
            .map_name = g_strconcat(CP_RAM_PREFIX, rb->idstr, NULL),
            .host = rb->host,
            .first = rb->offset / CP_BLOCK_SIZE,
            .pages = rb->used_length / CP_BLOCK_SIZE,
            .sparse = qemu_ram_is_shared(rb) &&
                      qemu_fd_getfs(rb->fd) == QEMU_FS_TYPE_TMPFS,
        };
        assert(block->first % BITS_PER_LONG == 0);
        memory_region_ref(block->mr);
        g_ptr_array_add(blocks, block);
    }
    return blocks;
}

bool cp_ram_blocks_changed(GPtrArray *blocks)
{
    unsigned i = 0;
    RAMBlock *rb;

    RCU_READ_LOCK_GUARD();
    RAMBLOCK_FOREACH(rb) {
        CpRamBlock *block;

        if (!qemu_ram_is_migratable(rb)) {
            continue;
        }
        block = i < blocks->len ? blocks->pdata[i++] : NULL;
        if (!block || block->rb != rb ||
            block->pages * CP_BLOCK_SIZE != rb->used_length ||
            strcmp(block->map_name + strlen(CP_RAM_PREFIX), rb->idstr)) {
            return true;
        }
    }
    return i != blocks->len;
}

HostMemoryBackend *cp_ram_backend(const CpRamBlock *block)
{
    return (HostMemoryBackend *)object_dynamic_cast(block->mr->owner,
                                                    TYPE_MEMORY_BACKEND);
}

uint32_t cp_ram_generation(void)
{
    return ram_list.version;
}

uint64_t cp_ram_page_limit(void)
{
    uint64_t limit = 0;
    RAMBlock *rb;

    RCU_READ_LOCK_GUARD();
    RAMBLOCK_FOREACH(rb) {
        limit = MAX(limit, (rb->offset + rb->max_length) / CP_BLOCK_SIZE);
    }
    return limit;
}

ram_addr_t cp_ram_locate(hwaddr address, hwaddr size)
{
    hwaddr offset, found = size;
    MemoryRegion *mr;

    RCU_READ_LOCK_GUARD();
    mr = address_space_translate(&address_space_memory, address, &offset,
                                 &found, true, MEMTXATTRS_UNSPECIFIED);
    return size && found == size && memory_region_is_ram(mr) &&
           object_dynamic_cast(mr->owner, TYPE_MEMORY_BACKEND) &&
           qemu_ram_is_migratable(mr->ram_block) &&
           (offset - address) % CP_BLOCK_SIZE == 0
           ? memory_region_get_ram_addr(mr) + offset : RAM_ADDR_INVALID;
}

bool cp_ram_survives_reset(hwaddr address)
{
    hwaddr offset, size = CP_BLOCK_SIZE;

    RCU_READ_LOCK_GUARD();
    return !memory_region_has_ram_discard_manager(
        address_space_translate(&address_space_memory, address, &offset, &size,
                                true, MEMTXATTRS_UNSPECIFIED));
}

static bool set_pages(void *pages, uint64_t page, uint64_t count, CpRef a,
                      CpRef b, Error **errp)
{
    bitmap_set(pages, page, count);
    return true;
}

bool cp_ram_diff(CpStore *store, const CpManifest *from, const CpManifest *to,
                 const CpRamBlock *block, unsigned long *pages, Error **errp)
{
    const CpMapRoot *a = cp_manifest_map(from, block->map_name, NULL);
    const CpMapRoot *b = cp_manifest_map(to, block->map_name, &error_abort);

    if (!a || a->size != b->size) {
        bitmap_fill(pages, block->pages);
        return true;
    }
    return a->ref == b->ref ||
           cp_map_diff(store, *a, *b, set_pages, pages, errp);
}
