/*
 * The template: a checkpoint's RAM in a sealed file, which its clones share
 *
 * The blocks lie in it one after the other, and pages of zeros are holes.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "common.h"
#include "load.h"

/* Gives each block its place.  Templates of one name have the same bytes. */
static void lay_out(RamLoad *rl)
{
    g_autofree char *subject = cp_common_subject(rl->load);
    GString *name = g_string_new(subject);

    FOR_EACH_BLOCK(block, rl) {
        if (block->shared) {
            g_string_append_printf(name, "\n%s %" PRIu64 " %" PRIu64,
                                   block->ram->map_name, block->root.size,
                                   block->root.ref);
            block->template_offset = rl->template_size;
            rl->template_size += block->root.size;
        }
    }
    rl->template_name = g_string_free(name, false);
}

bool cp_template_fill(Loader *loader, Block *block, CpMap *map, uint64_t page,
                      uint64_t end, uint8_t *buf)
{
    RamLoad *rl = loader->rl;

    for (size_t count; page < end; page += count) {
        uint64_t offset = block->template_offset + page * CP_BLOCK_SIZE;
        CpRef refs[BATCH_PAGES];

        count = MIN(BATCH_PAGES, end - page);
        if (!cp_map_refs(map, page, count, refs, &loader->err) ||
            !cp_store_read_sparse(rl->load->store, refs, count, buf,
                                  &loader->err)) {
            return false;
        }
        for (size_t at = 0, to; at < count; at = to + 1) {
            for (to = at; to < count && refs[to] != CP_REF_ZERO; to++) {
                continue;
            }
            if (!cp_common_write(rl->template_fd, buf + at * CP_BLOCK_SIZE,
                                 (to - at) * CP_BLOCK_SIZE,
                                 offset + at * CP_BLOCK_SIZE, &loader->err)) {
                return false;
            }
        }
    }
    return true;
}

static bool fill_all(void *opaque, int fd, Error **errp)
{
    RamLoad *rl = opaque;

    rl->template_fd = fd;
    FOR_EACH_BLOCK(block, rl) {
        block->method = block->shared ? METHOD_TEMPLATE : METHOD_NONE;
    }
    return cp_ram_write_blocks(rl, errp);
}

void cp_template_get(RamLoad *rl, Error **refusal, Error **errp)
{
    lay_out(rl);
    rl->handover = cp_common_get(rl->template_name, rl->template_size, fill_all,
                                 rl, refusal, errp);
    rl->template_fd = rl->handover ? cp_handover_file(rl->handover) : -1;
}
