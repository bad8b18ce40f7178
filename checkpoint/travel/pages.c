/*
 * The RAM of waypoints: which pages are written, and putting them back
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/ram/ram.h"
#include "qemu/bitmap.h"
#include "internal.h"

typedef struct Block {
    const CpRamBlock *ram;
    CpMap *map; /* the checkpoint's */
    unsigned long *written; /* since the last take or revert */
    unsigned long *ever; /* since the checkpoint */
} Block;

#define FOR_EACH_WRITTEN(page, block) \
    for (uint64_t page = find_first_bit((block)->written, (block)->ram->pages);\
         page < (block)->ram->pages; \
         page = find_next_bit((block)->written, (block)->ram->pages, page + 1))

static GPtrArray *ram;
static GArray *blocks;

static void block_clear(void *opaque)
{
    Block *block = opaque;

    cp_map_free(block->map);
    g_free(block->written);
    g_free(block->ever);
}

void cp_pages_begin(CpStore *store, const CpManifest *manifest)
{
    cp_pages_end();
    ram = cp_ram_blocks();
    blocks = g_array_new(false, false, sizeof(Block));
    g_array_set_clear_func(blocks, block_clear);
    FOR_EACH_POINTER(const CpRamBlock, r, ram) {
        Block block = {
            .ram = r,
            .map = cp_map_open(store,
                               *cp_manifest_map(manifest, r->map_name, NULL)),
            .written = bitmap_new(r->pages),
            .ever = bitmap_new(r->pages),
        };

        g_array_append_val(blocks, block);
    }
}

void cp_pages_end(void)
{
    g_clear_pointer(&blocks, g_array_unref);
    g_clear_pointer(&ram, g_ptr_array_unref);
}

bool cp_pages_usable(void)
{
    return ram && !cp_ram_blocks_changed(ram);
}

static void read_dirty_log(void)
{
    FOR_EACH_ELEMENT(Block, b, blocks) {
        if (cp_ram_log_take(b->ram, b->written)) {
            bitmap_or(b->ever, b->ever, b->written, b->ram->pages);
        }
    }
    cp_ram_log_rearm_tcg(ram);
}

void cp_pages_give_back(void)
{
    g_autoptr(GPtrArray) present = cp_ram_blocks();

    if (!cp_pages_usable()) {
        FOR_EACH_POINTER(const CpRamBlock, r, present) {
            cp_ram_log_give(r, NULL);
        }
        return;
    }
    read_dirty_log();
    FOR_EACH_ELEMENT(Block, b, blocks) {
        cp_ram_log_give(b->ram, b->ever);
    }
}

static void *key_of(const Block *block, uint64_t page)
{
    return GSIZE_TO_POINTER(block->ram->first + page);
}

GHashTable *cp_pages_take(void)
{
    GHashTable *set = g_hash_table_new_full(NULL, NULL, NULL, g_free);

    read_dirty_log();
    FOR_EACH_ELEMENT(Block, b, blocks) {
        FOR_EACH_WRITTEN(page, b) {
            g_hash_table_insert(set, key_of(b, page),
                                g_memdup2(b->ram->host + page * CP_BLOCK_SIZE,
                                          CP_BLOCK_SIZE));
        }
        bitmap_zero(b->written, b->ram->pages);
    }
    return set;
}

static void touch_page(void *key, void *data, void *unused)
{
    FOR_EACH_ELEMENT(Block, b, blocks) {
        uint64_t page = GPOINTER_TO_SIZE(key) - b->ram->first;

        if (page < b->ram->pages) {
            set_bit(page, b->written);
        }
    }
}

void cp_pages_touch(GHashTable *set)
{
    g_hash_table_foreach(set, touch_page, NULL);
}

static bool revert_page(Block *block, uint64_t page, GPtrArray *sets,
                        Error **errp)
{
    void *host = block->ram->host + page * CP_BLOCK_SIZE;
    uint8_t stored[CP_BLOCK_SIZE];
    const void *data = NULL;

    for (int i = sets->len - 1; i >= 0 && !data; i--) {
        data = g_hash_table_lookup(sets->pdata[i], key_of(block, page));
    }
    if (!data && !cp_map_read(block->map, page, 1, stored, errp)) {
        return false;
    }
    /* The code that was translated from an equal page can stay. */
    if (memcmp(host, data ?: stored, CP_BLOCK_SIZE)) {
        memcpy(host, data ?: stored, CP_BLOCK_SIZE);
        cp_ram_log_replaced(block->ram, page);
    }
    return true;
}

bool cp_pages_revert(GPtrArray *sets, Error **errp)
{
    read_dirty_log();
    FOR_EACH_ELEMENT(Block, b, blocks) {
        FOR_EACH_WRITTEN(page, b) {
            if (!revert_page(b, page, sets, errp)) {
                return false;
            }
        }
        bitmap_zero(b->written, b->ram->pages);
    }
    return true;
}
