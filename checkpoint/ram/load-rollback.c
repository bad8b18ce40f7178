/*
 * The pages that a rollback has to look at, and quick copies of them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bitmap.h"
#include "capture.h"

#define KEPT_PAGES (4 * CP_FEW_CHANGES)

static CpStage *kept;

static bool note_change(void *pages, uint64_t page, uint64_t count, CpRef a,
                        CpRef b, Error **errp)
{
    bitmap_set(pages, page, count);
    return true;
}

bool cp_ram_changes(const CpLoad *load, const CpRamBlock *block,
                    unsigned long *pages, Error **errp)
{
    const CpMapRoot *from = cp_manifest_map(load->base, block->map_name, NULL);
    const CpMapRoot *to = cp_manifest_map(load->manifest, block->map_name,
                                          NULL);

    if (kept && !load->again) {
        cp_stage_clear(kept, CP_FEW_CHANGES);
    }
    if (!from || from->size != to->size) {
        bitmap_fill(pages, block->pages);
        return true;
    }
    return from->ref == to->ref ||
           cp_map_diff(load->store, *from, *to, note_change, pages, errp);
}

const void *cp_ram_changes_read(const CpLoad *load, const CpRamBlock *block,
                                CpMap *map, uint64_t page, Error **errp)
{
    static uint8_t data[CP_BLOCK_SIZE];
    const void *copy;
    void *place;

    kept = kept ?: cp_stage_new();
    cp_stage_set_limit(kept, block->first + block->pages);
    copy = cp_stage_get(kept, block->first + page) ?:
           cp_ram_staged_copy(load->manifest, block->first + page);
    if (copy) {
        return copy;
    }
    if (!cp_map_read(map, page, 1, data, errp)) {
        return NULL;
    }
    if (cp_stage_count(kept) == KEPT_PAGES) {
        cp_stage_clear(kept, KEPT_PAGES);
    }
    place = cp_stage_place(kept, block->first + page);
    return place ? memcpy(place, data, CP_BLOCK_SIZE) : data;
}

void cp_ram_changes_forget(void)
{
    g_clear_pointer(&kept, cp_stage_free);
}
