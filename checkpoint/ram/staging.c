/*
 * The staging area
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/worker.h"
#include "cp/checkpoint/store/store.h"
#include "qemu/madvise.h"
#include "qemu/units.h"
#include "capture.h"

/* One huge page. */
#define SLAB_SIZE (2 * MiB)
#define SLAB_PAGES (SLAB_SIZE / CP_BLOCK_SIZE)

struct CpStage {
    GPtrArray *slabs;
    GArray *pages; /* the page number that each slot holds */
    GArray *slots; /* for each page number, its slot plus one, or 0 */
};

static void slab_free(void *slab)
{
    qemu_anon_ram_free(slab, SLAB_SIZE);
}

CpStage *cp_stage_new(void)
{
    CpStage *stage = g_new(CpStage, 1);

    stage->slabs = g_ptr_array_new_with_free_func(slab_free);
    stage->pages = g_array_new(false, false, sizeof(uint32_t));
    stage->slots = g_array_new(false, true, sizeof(uint32_t));
    return stage;
}

void cp_stage_free(CpStage *stage)
{
    g_ptr_array_unref(stage->slabs);
    g_array_unref(stage->pages);
    g_array_unref(stage->slots);
    g_free(stage);
}

size_t cp_stage_count(CpStage *stage)
{
    return stage->pages->len;
}

size_t cp_stage_room(CpStage *stage)
{
    return stage->slabs->len * SLAB_PAGES - stage->pages->len;
}

bool cp_stage_reserve(CpStage *stage, size_t pages)
{
    while (cp_stage_room(stage) < pages) {
        uint8_t *slab = cp_room_for(SLAB_SIZE, 0, NULL)
            ? qemu_anon_ram_alloc(SLAB_SIZE, NULL, false, false) : NULL;

        if (!slab) {
            return false;
        }
        qemu_madvise(slab, SLAB_SIZE, QEMU_MADV_HUGEPAGE);
        for (size_t at = 0; at < SLAB_SIZE; at += CP_BLOCK_SIZE) {
            slab[at] = 0;
        }
        g_ptr_array_add(stage->slabs, slab);
    }
    return true;
}

void cp_stage_set_limit(CpStage *stage, uint64_t pages)
{
    g_array_set_size(stage->slots, MAX(pages, stage->slots->len));
}

static uint32_t *slot_of(CpStage *stage, uint64_t page)
{
    return &g_array_index(stage->slots, uint32_t, page);
}

static void *slot_data(CpStage *stage, uint32_t slot)
{
    return g_ptr_array_index(stage->slabs, slot / SLAB_PAGES) +
           slot % SLAB_PAGES * CP_BLOCK_SIZE;
}

void *cp_stage_place(CpStage *stage, uint64_t page)
{
    uint32_t *slot = slot_of(stage, page);

    if (!*slot) {
        uint32_t number = page;

        if (!cp_stage_reserve(stage, 1)) {
            return NULL;
        }
        g_array_append_val(stage->pages, number);
        *slot = stage->pages->len;
    }
    return slot_data(stage, *slot - 1);
}

const void *cp_stage_get(CpStage *stage, uint64_t page)
{
    uint32_t slot = *slot_of(stage, page);

    return slot ? slot_data(stage, slot - 1) : NULL;
}

void cp_stage_clear(CpStage *stage, size_t pages)
{
    for (unsigned i = 0; i < stage->pages->len; i++) {
        *slot_of(stage, g_array_index(stage->pages, uint32_t, i)) = 0;
    }
    g_array_set_size(stage->pages, 0);
    g_ptr_array_set_size(stage->slabs, MIN(stage->slabs->len,
                                           DIV_ROUND_UP(pages, SLAB_PAGES)));
}
