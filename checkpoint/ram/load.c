/*
 * Loading RAM: the steps that all kinds of load have in common
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "exec/ram_addr.h"
#include "qapi/error.h"
#include "qemu/bitmap.h"
#include "lazy.h"
#include "load.h"
#include "origin.h"
#include "regions.h"

static const RamStrategy *const strategies[] = {
    [CP_LOAD_FULL] = &cp_ram_full,
    [CP_LOAD_FRESH] = &cp_ram_fresh,
    [CP_LOAD_ROLLBACK] = &cp_ram_rollback,
    [CP_LOAD_ONWARD] = &cp_ram_onward,
};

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

static void ram_begin(CpLoad *load)
{
    cp_lazy_before_load(load);
    cp_ram_shared_begin(load);
}

static void ram_load_free(RamLoad *rl)
{
    g_clear_pointer(&rl->handover, cp_handover_leave);
    g_free(rl->template_name);
    cp_manifest_unref(rl->ram_base);
    g_ptr_array_unref(rl->ram);
    g_free(rl->blocks);
    g_free(rl);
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
    /* Why the load cannot be lazy; load-fresh.c may find other reasons. */
    if (load->kind != CP_LOAD_ROLLBACK && load->opts->has_lazy &&
        !load->opts->lazy) {
        load->info->reason = g_strdup("lazy=off was given");
    } else if (load->kind != CP_LOAD_FRESH) {
        load->info->reason = g_strdup("the VM had run already");
    }
    rl = g_new0(RamLoad, 1);
    rl->load = load;
    rl->ram_base = cp_manifest_ref((CpManifest *)load->ram_base);
    rl->strategy = strategies[load->kind];
    rl->ram = g_steal_pointer(&ram);
    rl->blocks = g_steal_pointer(&blocks);
    rl->threads = MIN(cp_host_cores(), MAX_THREADS);
    for (int i = 0; i < rl->threads; i++) {
        rl->loaders[i].rl = rl;
    }
    if (!cp_ram_shared_check(rl, errp)) {
        g_clear_pointer(&rl, ram_load_free);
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

static void leave_out_persistent(Block *block, unsigned long *pages)
{
    if (block->persistent) {
        bitmap_andnot(pages, pages, block->persistent, block->ram->pages);
    }
}

static bool plan_block(RamLoad *rl, Block *block, Error **errp)
{
    uint64_t pages = block->ram->pages;

    block->wanted = bitmap_new(pages);
    cp_ram_log_take(block->ram, block->wanted);
    block->persistent = cp_regions_persistent(rl->load->machine->persistent,
                                              block->ram);
    if (!rl->strategy->plan(rl, block, errp)) {
        return false;
    }
    if (block->method == METHOD_COMPARE_WANTED) {
        leave_out_persistent(block, block->wanted);
        for (uint64_t i = 0; i < BITS_TO_LONGS(pages); i++) {
            rl->wanted += block->wanted[i] ? ctpopl(block->wanted[i]) : 0;
        }
    }
    return true;
}

static bool plan_and_write(RamLoad *rl, Error **errp)
{
    FOR_EACH_BLOCK(block, rl) {
        if (!plan_block(rl, block, errp)) {
            return false;
        }
    }
    cp_ram_log_rearm_tcg(rl->ram);
    return rl->strategy->write(rl, errp);
}

static bool ram_apply(void *opaque, Error **errp)
{
    RamLoad *rl = opaque;

    /* The dirty log tells ram_repair() what the reset overwrites. */
    if (!cp_ram_log_start(CP_LOG_LOAD, errp)) {
        return false;
    }
    rl->applied = rl->load->touched = true;
    cp_breakpoints_lift();
    cp_ram_shadows_survey(rl);
    if (rl->load->kind == CP_LOAD_ROLLBACK ||
        rl->load->kind == CP_LOAD_ONWARD) {
        cp_ram_log_sync();
    }
    cp_ram_log_mute_kvm();

    FOR_EACH_BLOCK(block, rl) {
        block->old_size = memory_region_size(block->ram->mr);
        resize(block, block->root.size);
    }
    cp_ram_shadows_begin(rl);
    return cp_ram_shadows_end(rl, plan_and_write(rl, errp), errp);
}

static bool ram_repair(void *opaque, Error **errp)
{
    RamLoad *rl = opaque;

    FOR_EACH_BLOCK(block, rl) {
        resize(block, block->root.size);
        block->overwritten = block->overwritten ?:
                             bitmap_new(block->ram->pages);
        cp_ram_log_take(block->ram, block->overwritten);
        leave_out_persistent(block, block->overwritten);
        block->method = METHOD_REPAIR;
    }
    if (rl->strategy->repair) {
        rl->strategy->repair(rl);
    }
    cp_ram_log_rearm_tcg(rl->ram);
    return cp_ram_write_blocks(rl, errp);
}

static bool ram_finish(void *opaque, Error **errp)
{
    RamLoad *rl = opaque;

    return !rl->load->info->lazy || cp_lazy_commit(errp);
}

static void ram_revert(void *opaque)
{
    RamLoad *rl = opaque;

    if (!rl->applied) {
        return;
    }
    if (rl->strategy->revert) {
        rl->strategy->revert(rl);
    }
    cp_ram_settle_old_pages(rl, true);
    FOR_EACH_BLOCK(block, rl) {
        resize(block, block->old_size);
    }
}

static void ram_end(void *opaque, bool loaded)
{
    RamLoad *rl = opaque;

    if (rl->applied) {
        cp_ram_log_stop(CP_LOG_LOAD);
        cp_ram_log_unmute_kvm(rl->load->info->reset ? rl->ram : NULL);
        rl->strategy->end(rl, loaded);
        if (loaded) {
            rl->load->info->shared = cp_ram_is_shared(rl->load);
            cp_ram_origin_set(rl->load, cp_ram_on_template());
        }
        cp_breakpoints_plant(loaded);
    }
    cp_ram_settle_old_pages(rl, false);
    FOR_EACH_BLOCK(block, rl) {
        /* They were not loaded, so they differ from the new base. */
        if (loaded && block->persistent) {
            cp_ram_log_give(block->ram, block->persistent);
        }
        g_free(block->wanted);
        g_free(block->overwritten);
        g_free(block->persistent);
        g_free(block->changed);
    }
    ram_load_free(rl);
}

const CpLoadOps cp_load_ram = {
    .begin = ram_begin,
    .check = ram_check,
    .apply = ram_apply,
    .repair = ram_repair,
    .finish = ram_finish,
    .revert = ram_revert,
    .end = ram_end,
};
