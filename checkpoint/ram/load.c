/*
 * Loading RAM: which pages, and the way back
 *
 * A rollback looks only at the dirty pages and those in which the two
 * checkpoints differ.
 *
 * A VM that has not run yet has next to nothing in common with the checkpoint.
 * The pages of its large blocks are moved aside instead, which leaves those
 * empty: for a lazy load, or for the loaders to decode into directly.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/load.h"
#include "cp/checkpoint/engine/worker.h"
#include "cp/target/target.h"
#include "exec/ram_addr.h"
#include "exec/tb-flush.h"
#include "hw/core/cpu.h"
#include "hw/virtio/vhost.h"
#include "qapi/error.h"
#include "qemu/bitmap.h"
#include "system/hostmem.h"
#include "system/runstate.h"
#include "system/system.h"
#include "system/tcg.h"
#include "lazy.h"
#include "load.h"
#include "regions.h"

#define LARGE_PAGES (2 * UNIT_PAGES)

static bool check_block(const CpRamBlock *ram, const CpMapRoot *root,
                        Error **errp)
{
    RAMBlock *rb = ram->rb;

    if (!root) {
        error_setg(errp, "this VM has memory or a ROM '%s' that the checkpoint "
                   "lacks; start with the same devices", rb->idstr);
        return false;
    }
    if (root->size != rb->used_length &&
        (!(rb->flags & RAM_RESIZEABLE) || root->size > rb->max_length ||
         root->size % CP_BLOCK_SIZE || !root->size)) {
        error_setg(errp, "'%s' has %" PRIu64 " bytes in the checkpoint and %"
                   PRIu64 " in this VM; start with the same ROM file or size",
                   rb->idstr, root->size, (uint64_t)rb->used_length);
        return false;
    }
    return true;
}

static gboolean has_map_name(const void *block, const void *name)
{
    return g_str_equal(((const CpRamBlock *)block)->map_name, name);
}

static void *ram_check(CpLoad *load, Error **errp)
{
    g_autoptr(GPtrArray) ram = cp_ram_blocks();
    g_autofree Block *blocks = g_new0(Block, ram->len);
    GHashTableIter iter;
    RamLoad *rl;
    void *name;

    g_hash_table_iter_init(&iter, load->manifest->maps);
    while (g_hash_table_iter_next(&iter, &name, NULL)) {
        if (g_str_has_prefix(name, CP_RAM_PREFIX) &&
            !g_ptr_array_find_with_equal_func(ram, name, has_map_name, NULL)) {
            error_setg(errp, "the checkpoint has memory or a ROM '%s' that "
                       "this VM lacks; start with the same devices",
                       (char *)name + strlen(CP_RAM_PREFIX));
            return NULL;
        }
    }
    for (unsigned i = 0; i < ram->len; i++) {
        CpRamBlock *r = ram->pdata[i];
        const CpMapRoot *root = cp_manifest_map(load->manifest, r->map_name,
                                                NULL);

        if (!check_block(r, root, errp)) {
            return NULL;
        }
        blocks[i] = (Block) { .ram = r, .root = *root };
    }

    if (!cp_room_for(0, 0, errp)) {
        return NULL;
    }
    rl = g_new0(RamLoad, 1);
    rl->load = load;
    rl->ram = g_steal_pointer(&ram);
    rl->blocks = g_steal_pointer(&blocks);
    rl->threads = MIN(g_get_num_processors(), MAX_THREADS);
    for (int i = 0; i < rl->threads; i++) {
        rl->loaders[i].rl = rl;
        rl->loaders[i].old_pages = g_array_new(false, false, sizeof(OldPage));
    }
    return rl;
}

static void resize(Block *block, uint64_t size)
{
    RAMBlock *rb = block->ram->rb;

    if (ROUND_UP(size, CP_BLOCK_SIZE) != rb->used_length) {
        qemu_ram_resize(rb, size, &error_abort);
    }
    block->ram->pages = rb->used_length / CP_BLOCK_SIZE;
}

/* Is this memory ours alone, and does nothing count on its staying mapped? */
static bool can_move(const CpRamBlock *ram)
{
    HostMemoryBackend *backend = (HostMemoryBackend *)
        object_dynamic_cast(ram->mr->owner, TYPE_MEMORY_BACKEND);

    return ram->pages >= LARGE_PAGES && ram->rb->fd < 0 &&
           !(ram->rb->flags & (RAM_SHARED | RAM_PREALLOC | RAM_RESIZEABLE)) &&
           !(backend && backend->prealloc) && !should_mlock(mlock_state) &&
           !memory_region_has_ram_discard_manager(ram->mr) &&
           !ram_block_discard_is_disabled();
}

static void move_aside(Block *block)
{
    void *aside = mremap(block->ram->host, block->root.size, block->root.size,
                         MREMAP_MAYMOVE | MREMAP_DONTUNMAP, NULL);

    block->aside = aside == MAP_FAILED ? NULL : aside;
    block->skipped = block->aside;
}

static void move_back(Block *block)
{
    if (mremap(g_steal_pointer(&block->aside), block->root.size,
               block->root.size, MREMAP_MAYMOVE | MREMAP_FIXED,
               block->ram->host) == MAP_FAILED) {
        error_setg_errno(&error_fatal, errno, "Cannot give '%s' its pages back",
                         block->ram->rb->idstr);
    }
}

static bool start_lazily(RamLoad *rl, GPtrArray *empty, Error **errp)
{
    if (!rl->load->lazy) {
        error_setg(errp, "lazy=off was given");
    } else if (!runstate_check(RUN_STATE_PRELAUNCH)) {
        error_setg(errp, "the VM had run already");
    } else if (!empty->len) {
        error_setg(errp, "its RAM is shared, pinned or preallocated");
    } else if (vhost_get_max_memslots() != UINT_MAX) {
        error_setg(errp, "vhost could send what a damaged page leaves");
    } else if (!rl->load->manifest->pin) {
        error_setg(errp, "a prune could take pages from this store meanwhile");
    } else {
        return cp_lazy_start(rl->load->store, rl->load->manifest, empty, errp);
    }
    return false;
}

/* After the reset, which may have written to them again. */
static void refill(RamLoad *rl)
{
    g_autoptr(GPtrArray) empty = cp_ram_blocks();
    g_autoptr(Error) reason = NULL;

    for (int i = rl->ram->len - 1; i >= 0; i--) {
        Block *block = &rl->blocks[i];

        if (block->aside) {
            madvise(block->ram->host, block->root.size, MADV_DONTNEED);
        } else {
            g_ptr_array_remove_index(empty, i);
        }
    }
    rl->lazy = start_lazily(rl, empty, &reason);
    rl->load->eager_reason = reason ? g_strdup(error_get_pretty(reason)) : NULL;
}

static void spare(Block *block, unsigned long *pages)
{
    if (block->spared) {
        bitmap_andnot(pages, pages, block->spared, block->ram->pages);
    }
}

static bool choose_pages(CpLoad *load, Block *block, Error **errp)
{
    uint64_t pages = block->ram->pages;
    g_autofree unsigned long *wanted = bitmap_new(pages);

    cp_ram_log_take(block->ram, wanted);
    block->spared = cp_regions_persistent(load->machine->persistent,
                                          block->ram);
    if (!load->base && !block->spared) {
        return true;
    }
    if (!load->base || ROUND_UP(block->old_size, CP_BLOCK_SIZE) !=
                       block->root.size) {
        bitmap_fill(wanted, pages);
    }
    if (load->base && !cp_ram_changes(load, block->ram, wanted, errp)) {
        return false;
    }
    spare(block, wanted);
    for (uint64_t i = 0; i < BITS_TO_LONGS(pages); i++) {
        load->pages += wanted[i] ? ctpopl(wanted[i]) : 0;
    }
    block->wanted = g_steal_pointer(&wanted);
    block->hot = load->again ? bitmap_new(pages) : NULL;
    return true;
}

static bool load_pages(RamLoad *rl, Error **errp)
{
    CpLoad *load = rl->load;

    return load->base && load->base->id == load->manifest->id &&
           load->pages <= CP_FEW_CHANGES
           ? cp_ram_load_few(rl, errp) : cp_ram_load_blocks(rl, errp);
}

static bool ram_apply(void *opaque, Error **errp)
{
    RamLoad *rl = opaque;

    /* The log tells ram_repair() what the reset overwrites. */
    rl->log_was_active = cp_ram_log_active();
    if (!cp_ram_log_start(errp)) {
        return false;
    }
    cp_breakpoints_lift();
    rl->shadows = cp_shadow_survey(rl->ram);
    if (rl->load->base) {
        cp_ram_log_sync();
    }
    rl->applied = true;
    cp_ram_log_mute_kvm();

    for (unsigned i = 0; i < rl->ram->len; i++) {
        Block *block = &rl->blocks[i];

        block->old_size = memory_region_size(block->ram->mr);
        resize(block, block->root.size);
    }
    for (Block *b = rl->blocks; b < rl->blocks + rl->ram->len; b++) {
        if (!choose_pages(rl->load, b, errp)) {
            return false;
        }
        if (runstate_check(RUN_STATE_PRELAUNCH) && !b->wanted &&
            can_move(b->ram) && cp_room_for(b->root.size, 0, NULL)) {
            move_aside(b);
        }
    }
    cp_ram_log_rearm_tcg(rl->ram);
    /* Only a rollback sees the old contents of all that it replaces. */
    rl->shadows_outdated = rl->shadows == CP_SHADOWS_ANY ||
                           (rl->shadows && !rl->load->base);
    return load_pages(rl, errp) &&
           (!rl->shadows_outdated || cp_shadow_drop(errp));
}

static bool ram_repair(void *opaque, Error **errp)
{
    RamLoad *rl = opaque;

    if (!rl->refilled && !rl->load->base) {
        refill(rl);
    }
    for (unsigned i = 0; i < rl->ram->len; i++) {
        Block *block = &rl->blocks[i];

        resize(block, block->root.size);
        block->overwritten = block->overwritten ?:
                             bitmap_new(block->ram->pages);
        cp_ram_log_take(block->ram, block->overwritten);
        spare(block, block->overwritten);
        /* A second repair is only on the way back. */
        block->skipped = block->aside && (rl->lazy || rl->refilled);
    }
    rl->refilled = true;
    cp_ram_log_rearm_tcg(rl->ram);
    return cp_ram_load_blocks(rl, errp);
}

static bool ram_confirm(void *opaque, Error **errp)
{
    RamLoad *rl = opaque;

    return !rl->lazy || cp_lazy_commit(errp);
}

static void ram_revert(void *opaque)
{
    RamLoad *rl = opaque;

    if (!rl->applied) {
        return;
    }
    if (rl->lazy) {
        cp_lazy_cancel();
    }
    for (int i = 0; i < rl->threads; i++) {
        GArray *pages = rl->loaders[i].old_pages;

        for (unsigned j = 0; j < pages->len; j++) {
            OldPage *old = &g_array_index(pages, OldPage, j);

            if (old->data) {
                memcpy(old->host, old->data, CP_BLOCK_SIZE);
            } else {
                memset(old->host, 0, CP_BLOCK_SIZE);
            }
        }
    }
    for (unsigned i = 0; i < rl->ram->len; i++) {
        resize(&rl->blocks[i], rl->blocks[i].old_size);
        if (rl->blocks[i].aside) {
            move_back(&rl->blocks[i]);
        }
    }
}

/* Tell the other users of the log, and have KVM's watch the pages again. */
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
        if (rearm && !(block->hot && test_bit(page, block->hot))) {
            g_array_append_val(cold, page);
        }
    }
    cp_ram_log_rearm_kvm(block->ram, (uint32_t *)cold->data, cold->len);
}

static void ram_end(void *opaque, bool loaded)
{
    RamLoad *rl = opaque;

    if (rl->applied) {
        if (!rl->log_was_active) {
            cp_ram_log_stop();
        }
        cp_ram_log_unmute_kvm(rl->load->reset ? rl->ram : NULL);
    }
    /* A rollback drops translated code page by page, in announce(). */
    if (loaded && !rl->load->base && tcg_enabled()) {
        tb_flush(first_cpu);
    }
    for (Block *b = rl->blocks; b < rl->blocks + rl->ram->len; b++) {
        if (rl->load->base && b->wanted) {
            announce(b, !rl->load->reset);
        }
        /* They are not as the checkpoint has them. */
        if (loaded && b->spared) {
            cp_ram_log_give(b->ram, b->spared);
        }
    }
    if (rl->applied) {
        cp_breakpoints_plant(loaded);
    }
    for (int i = 0; i < rl->threads; i++) {
        GArray *pages = rl->loaders[i].old_pages;

        for (unsigned j = 0; j < pages->len; j++) {
            g_free(g_array_index(pages, OldPage, j).data);
        }
        g_array_unref(pages);
    }
    for (unsigned i = 0; i < rl->ram->len; i++) {
        if (rl->blocks[i].aside) {
            munmap(rl->blocks[i].aside, rl->blocks[i].root.size);
        }
        g_free(rl->blocks[i].wanted);
        g_free(rl->blocks[i].overwritten);
        g_free(rl->blocks[i].spared);
        g_free(rl->blocks[i].hot);
    }
    g_ptr_array_unref(rl->ram);
    g_free(rl->blocks);
    g_free(rl);
}

const CpLoadOps cp_load_ram = {
    .check = ram_check,
    .apply = ram_apply,
    .repair = ram_repair,
    .confirm = ram_confirm,
    .revert = ram_revert,
    .end = ram_end,
};
