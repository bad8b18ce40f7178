/*
 * A full load of RAM: every page is compared with the checkpoint's
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "exec/tb-flush.h"
#include "hw/core/cpu.h"
#include "qemu/bitmap.h"
#include "system/tcg.h"
#include "load.h"

static bool full_plan(RamLoad *rl, Block *block, Error **errp)
{
    /* Only a rollback sees the old contents of all that it replaces. */
    rl->shadows.outdated |= rl->shadows.kind != CP_SHADOWS_NONE;
    block->method = METHOD_COMPARE_ALL;
    if (block->persistent) {
        bitmap_fill(block->wanted, block->ram->pages);
        block->method = METHOD_COMPARE_WANTED;
    }
    return true;
}

static void full_end(RamLoad *rl, bool loaded)
{
    if (loaded && tcg_enabled()) {
        tb_flush(first_cpu);
    }
}

const RamStrategy cp_ram_full = {
    .plan = full_plan,
    .write = cp_ram_write_blocks,
    .end = full_end,
};
