/*
 * Loading RAM with share-ram: mapping the checkpoint's template over it
 *
 * The mapping is private, so the host copies a page when it is first written.
 * It stays until such a load of another checkpoint.  All other loads write only
 * the pages that differ, and so leave the rest shared.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "exec/ram_addr.h"
#include "hw/boards.h"
#include "qapi/error.h"
#include "qemu/bitmap.h"
#include "qemu/error-report.h"
#include "system/hostmem.h"
#include "common.h"
#include "load.h"

/* What RAM lies on, if anything */
static struct {
    CpHandover *handover;
    char *subject;
    CpForecast *forecast; /* or NULL */
} mapped;

bool cp_ram_is_shared(const CpLoad *load)
{
    g_autofree char *subject = mapped.subject ? cp_common_subject(load) : NULL;

    return subject && g_str_equal(subject, mapped.subject);
}

bool cp_ram_on_template(void)
{
    return mapped.handover;
}

/* A discarded page would turn into the template's, and not into zeros. */
static void forbid_discards(bool forbid)
{
    /* This fails only for devices that checkpoints refuse. */
    ram_block_uncoordinated_discard_disable(forbid);
}

static bool can_share(const CpRamBlock *ram)
{
    HostMemoryBackend *backend = cp_ram_backend(ram);
    bool can;

    /* Discards that others forbid are a sign that they have pinned RAM. */
    if (mapped.handover) {
        forbid_discards(false);
    }
    can = cp_ram_can_move(ram) &&
          !(backend && backend->policy != HOST_MEM_POLICY_DEFAULT);
    if (mapped.handover) {
        forbid_discards(true);
    }
    return can;
}

static bool asks_to_share(const CpLoad *load)
{
    return load->opts->share_ram && !cp_ram_is_shared(load);
}

void cp_ram_shared_begin(CpLoad *load)
{
    g_autoptr(GPtrArray) blocks = NULL;

    cp_forecast_stop(mapped.forecast);
    if (asks_to_share(load) && !cp_store_in_memory(load->store)) {
        blocks = cp_ram_blocks();
        FOR_EACH_POINTER(CpRamBlock, ram, blocks) {
            if (cp_ram_backend(ram) && can_share(ram)) {
                load->base = load->ram_base = NULL;
            }
        }
    }
}

/*
 * Returns whether any is main memory: the devices' alone is not worth it.
 * @refusal names main memory that is left out.
 */
static bool choose_blocks(RamLoad *rl, Error **refusal)
{
    bool any = false;

    if (cp_store_in_memory(rl->load->store)) {
        error_setg(refusal, "no other process can load a checkpoint in memory");
        return false;
    }
    FOR_EACH_BLOCK(block, rl) {
        block->shared = can_share(block->ram);
        if (!cp_ram_backend(block->ram)) {
            continue;
        }
        any |= block->shared;
        if (!block->shared && !*refusal) {
            error_setg(refusal, "the memory '%s' is tiny, in a file, pinned, "
                       "preallocated, pluggable or bound to host nodes",
                       block->ram->rb->idstr);
        }
    }
    return any;
}

bool cp_ram_shared_check(RamLoad *rl, Error **errp)
{
    ERRP_GUARD();
    g_autoptr(Error) refusal = NULL;
    CpLoadInfo *info = rl->load->info;

    if (asks_to_share(rl->load) && choose_blocks(rl, &refusal)) {
        Error *graver = NULL;

        cp_template_get(rl, &graver, errp);
        error_propagate(&graver, g_steal_pointer(&refusal));
        refusal = graver;
    }
    if (*errp) {
        return false;
    }
    if (refusal) {
        info->not_shared = g_strdup(error_get_pretty(refusal));
        warn_report("share-ram does not apply: %s", info->not_shared);
    }
    if (rl->handover) {
        g_free(info->reason);
        info->reason = g_strdup("share-ram=on was given");
        rl->strategy = &cp_ram_shared;
    }
    return true;
}

static bool map(const Block *block, size_t at, size_t size, int fd)
{
    int flags = MAP_PRIVATE | MAP_FIXED | (fd < 0 ? MAP_ANONYMOUS : 0) |
                (qemu_ram_is_noreserve(block->ram->rb) ? MAP_NORESERVE : 0);

    return mmap(block->ram->host + at, size, PROT_READ | PROT_WRITE, flags, fd,
                fd < 0 ? 0 : block->template_offset + at) != MAP_FAILED;
}

static bool has_data(const Block *block, int fd, size_t at)
{
    off_t offset = block->template_offset + at;
    off_t data = lseek(fd, offset, SEEK_DATA);

    return data < 0 ? errno != ENXIO : data < offset + cp_ram_stride(block);
}

/* Touching a hole would add a page to the template, so large ones stay out. */
static bool map_template(const Block *block, int fd)
{
    size_t size = block->root.size, step = cp_ram_stride(block);

    for (size_t at = 0, end; at < size; at = end) {
        bool data = has_data(block, fd, at);

        for (end = at + step; end < size && has_data(block, fd, end) == data;
             end += step) {
            continue;
        }
        if (!map(block, at, MIN(end, size) - at, data ? fd : -1)) {
            return false;
        }
    }
    return true;
}

/* As QEMU has advised for the mapping that this one replaces, but for @huge */
static void advise(const Block *block, bool huge)
{
    HostMemoryBackend *backend = cp_ram_backend(block->ram);
    size_t size = block->root.size;
    void *host = block->ram->host;

    if (!machine_dump_guest_core(current_machine) ||
        (backend && !backend->dump)) {
        madvise(host, size, MADV_DONTDUMP);
    }
    cp_ram_allow_merging(block);
    madvise(host, size, MADV_DONTFORK);
    madvise(host, size, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

static void keep_persistent(const Block *block)
{
    uint64_t pages = block->persistent ? block->ram->pages : 0;

    for (uint64_t page = find_first_bit(block->persistent, pages); page < pages;
         page = find_next_bit(block->persistent, pages, page + 1)) {
        memcpy(block->ram->host + page * CP_BLOCK_SIZE,
               block->aside + page * CP_BLOCK_SIZE, CP_BLOCK_SIZE);
    }
}

static bool shared_plan(RamLoad *rl, Block *block, Error **errp)
{
    cp_ram_full.plan(rl, block, &error_abort);
    if (!block->shared) {
        return true;
    }
    block->method = METHOD_NONE;
    if (!cp_aside_make(block, errp)) {
        return false;
    }
    if (!map_template(block, rl->template_fd)) {
        error_setg_errno(errp, errno, "the host cannot map the pages to share");
        return false;
    }
    /* A page that is written is to cost only itself. */
    advise(block, false);
    keep_persistent(block);
    return true;
}

static void shared_revert(RamLoad *rl)
{
    FOR_EACH_BLOCK(block, rl) {
        if (!block->aside) {
            continue;
        }
        /* What was empty has not been moved, and now lies on the template. */
        if (!map(block, 0, block->root.size, -1)) {
            error_setg_errno(&error_fatal, errno, "Cannot map '%s' again",
                             block->ram->rb->idstr);
        }
        advise(block, true);
        cp_aside_put_back(block);
    }
}

static void shared_end(RamLoad *rl, bool loaded)
{
    FOR_EACH_BLOCK(block, rl) {
        cp_aside_drop(block);
    }
    if (loaded) {
        if (mapped.handover) {
            g_clear_pointer(&mapped.forecast, cp_forecast_free);
            cp_handover_leave(mapped.handover);
        } else {
            forbid_discards(true);
        }
        g_free(mapped.subject);
        mapped.handover = g_steal_pointer(&rl->handover);
        mapped.subject = cp_common_subject(rl->load);
        mapped.forecast = cp_forecast_new(rl);
    }
    cp_ram_full.end(rl, loaded);
}

const RamStrategy cp_ram_shared = {
    .plan = shared_plan,
    .write = cp_ram_write_blocks,
    .revert = shared_revert,
    .end = shared_end,
};
