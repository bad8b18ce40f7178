/*
 * The staging area: copies of dirty pages that wait for the writer
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/worker.h"
#include "qemu/madvise.h"
#include "capture.h"

/* One huge page. */
#define SLAB_SIZE (2 * MiB)
#define SLAB_PAGES (SLAB_SIZE / CP_BLOCK_SIZE)

struct CpStaging {
    GPtrArray *slabs;
    GArray *pages; /* the number of the page in each slot */
    GArray *slots; /* for each page number, its slot plus one, or 0 */
};

static void slab_free(void *slab)
{
    qemu_anon_ram_free(slab, SLAB_SIZE);
}

CpStaging *cp_staging_new(void)
{
    CpStaging *staging = g_new(CpStaging, 1);

    staging->slabs = g_ptr_array_new_with_free_func(slab_free);
    staging->pages = g_array_new(false, false, sizeof(uint32_t));
    staging->slots = g_array_new(false, true, sizeof(uint32_t));
    return staging;
}

void cp_staging_free(CpStaging *staging)
{
    g_ptr_array_unref(staging->slabs);
    g_array_unref(staging->pages);
    g_array_unref(staging->slots);
    g_free(staging);
}

size_t cp_staging_count(CpStaging *staging)
{
    return staging->pages->len;
}

size_t cp_staging_room(CpStaging *staging)
{
    return staging->slabs->len * SLAB_PAGES - staging->pages->len;
}

bool cp_staging_reserve(CpStaging *staging, size_t pages)
{
    while (cp_staging_room(staging) < pages) {
        uint8_t *slab = cp_room_for(SLAB_SIZE, 0, NULL)
            ? qemu_anon_ram_alloc(SLAB_SIZE, NULL, false, false) : NULL;

        if (!slab) {
            return false;
        }
        qemu_madvise(slab, SLAB_SIZE, QEMU_MADV_HUGEPAGE);
        for (size_t at = 0; at < SLAB_SIZE; at += CP_BLOCK_SIZE) {
            slab[at] = 0;
        }
        g_ptr_array_add(staging->slabs, slab);
    }
    return true;
}

void cp_staging_set_limit(CpStaging *staging, uint64_t pages)
{
    g_array_set_size(staging->slots, MAX(pages, staging->slots->len));
}

static uint32_t *slot_of(CpStaging *staging, uint64_t page)
{
    return &g_array_index(staging->slots, uint32_t, page);
}

static void *slot_data(CpStaging *staging, uint32_t slot)
{
    return g_ptr_array_index(staging->slabs, slot / SLAB_PAGES) +
           slot % SLAB_PAGES * CP_BLOCK_SIZE;
}

void *cp_staging_place(CpStaging *staging, uint64_t page)
{
    uint32_t *slot = slot_of(staging, page);

    if (!*slot) {
        uint32_t number = page;

        if (!cp_staging_reserve(staging, 1)) {
            return NULL;
        }
        g_array_append_val(staging->pages, number);
        *slot = staging->pages->len;
    }
    return slot_data(staging, *slot - 1);
}

const void *cp_staging_get(CpStaging *staging, uint64_t page)
{
    uint32_t slot = *slot_of(staging, page);

    return slot ? slot_data(staging, slot - 1) : NULL;
}

void cp_staging_clear(CpStaging *staging, size_t pages)
{
    for (unsigned i = 0; i < staging->pages->len; i++) {
        *slot_of(staging, g_array_index(staging->pages, uint32_t, i)) = 0;
    }
    g_array_set_size(staging->pages, 0);
    g_ptr_array_set_size(staging->slabs, MIN(staging->slabs->len,
                                             DIV_ROUND_UP(pages, SLAB_PAGES)));
}
