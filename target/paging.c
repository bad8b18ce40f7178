/*
 * Walking a guest's page tables
 *
 * A table is followed only from the first entry that leads to it.  Linux links
 * some tables thousands of times, and a hostile guest could do far worse.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bitops.h"
#include "qemu/bswap.h"
#include "arch.h"

typedef struct Walk {
    const CpArch *arch;
    const CpTree *tree;
    CpTableFunc *read_table;
    CpPageFunc *visit;
    void *opaque;
    GHashTable *seen; /* a table's address, plus its level */
} Walk;

bool cp_paging_on(const CpArch *arch, const CpMmu *mmu)
{
    CpTree trees[CP_TREES_MAX];

    return arch->trees(mmu, trees);
}

static bool walk_table(Walk *walk, uint64_t address, int level, uint64_t start,
                       Error **errp)
{
    const CpTree *tree = walk->tree;
    uint64_t span = 1ULL << cp_tree_shift(tree, level);
    size_t size = cp_tree_entries(tree, level) * tree->entry_size;
    g_autofree uint8_t *table = NULL;

    if (!g_hash_table_add(walk->seen, GSIZE_TO_POINTER(address + level))) {
        return true;
    }
    table = g_malloc0(size);
    for (size_t at = 0; at < size; at += CP_BLOCK_SIZE) {
        if (!walk->read_table(walk->opaque, address + at, table + at,
                              MIN(size, CP_BLOCK_SIZE), errp)) {
            return false;
        }
    }
    for (size_t at = 0; at < size; at += tree->entry_size) {
        uint64_t virtual = start + at / tree->entry_size * span;
        CpTreeEntry entry = walk->arch->decode(
            ldn_le_p(table + at, tree->entry_size), level, virtual);

        if (!entry.present) {
            continue;
        }
        if (cp_tree_maps_page(tree, level, entry)) {
            if (tree->split) {
                virtual = sextract64(virtual, 0, tree->address_bits);
            }
            walk->visit(walk->opaque, virtual, ROUND_DOWN(entry.target, span),
                        span, entry.user);
        } else if (!walk_table(walk, entry.target, level - 1, virtual, errp)) {
            return false;
        }
    }
    return true;
}

bool cp_paging_walk(const CpArch *arch, const CpMmu *mmu,
                    CpTableFunc *read_table, CpPageFunc *visit, void *opaque,
                    Error **errp)
{
    CpTree trees[CP_TREES_MAX];
    int count = arch->trees(mmu, trees);

    for (const CpTree *tree = trees; tree < trees + count; tree++) {
        g_autoptr(GHashTable) seen = g_hash_table_new(NULL, NULL);
        Walk walk = { arch, tree, read_table, visit, opaque, seen };

        if (!walk_table(&walk, tree->root, cp_tree_top_level(tree), tree->start,
                        errp)) {
            return false;
        }
    }
    return true;
}
