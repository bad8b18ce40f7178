/*
 * Checking that a replay has ended in its checkpoint's state
 *
 * Only a page that the replay wrote, or that differs between the two
 * checkpoints, can be wrong.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/vm.h"
#include "cp/checkpoint/ram/ram.h"
#include "cp/target/target.h"
#include "hw/core/cpu.h"
#include "qapi/error.h"
#include "qemu/bitmap.h"
#include "replay.h"

bool cp_verify_begin(Error **errp)
{
    g_autoptr(GPtrArray) blocks = cp_ram_blocks();

    if (!cp_ram_log_start(CP_LOG_REPLAY, errp)) {
        return false;
    }
    FOR_EACH_POINTER(CpRamBlock, block, blocks) {
        g_autofree unsigned long *earlier = bitmap_new(block->pages);

        cp_ram_log_take(block, earlier);
    }
    cp_ram_log_rearm_tcg(blocks);
    return true;
}

static bool verify_block(CpStore *store, const CpManifest *from,
                         const CpManifest *to, const CpRamBlock *block,
                         Error **errp)
{
    const CpMapRoot *root = cp_manifest_map(to, block->map_name, NULL);
    const char *name = block->map_name + strlen(CP_RAM_PREFIX);
    g_autofree unsigned long *suspects = bitmap_new(block->pages);
    g_autoptr(CpMap) map = NULL;
    uint8_t data[CP_BLOCK_SIZE];

    if (!root || root->size != block->pages * CP_BLOCK_SIZE) {
        error_setg(errp, "the replay diverged: RAM block '%s' has another size",
                   name);
        return false;
    }
    if (!cp_ram_diff(store, from, to, block, suspects, errp)) {
        return false;
    }
    cp_ram_log_take(block, suspects);

    map = cp_map_open(store, *root);
    for (uint64_t page = find_first_bit(suspects, block->pages);
         page < block->pages;
         page = find_next_bit(suspects, block->pages, page + 1)) {
        if (!cp_map_read(map, page, 1, data, errp)) {
            return false;
        }
        if (memcmp(data, block->host + page * CP_BLOCK_SIZE, CP_BLOCK_SIZE)) {
            error_setg(errp, "the replay diverged: the page at 0x%" PRIx64
                       " of '%s' differs", page * CP_BLOCK_SIZE, name);
            return false;
        }
    }
    return true;
}

static bool same_vcpus(GBytes *vcpus)
{
    size_t size;
    const CpVcpu *end = g_bytes_get_data(vcpus, &size);
    CPUState *cpu;

    if (size != cp_vm_cpus() * sizeof(CpVcpu)) {
        return false;
    }
    CPU_FOREACH(cpu) {
        CpVcpu now = cp_vcpu_get(cpu);

        /* A replayed vCPU may wake before its interrupt is due; ignore that. */
        now.halted = end->halted;
        if (memcmp(&now, end++, sizeof(now))) {
            return false;
        }
    }
    return true;
}

bool cp_verify(CpStore *store, const CpManifest *from, const CpManifest *to,
               Error **errp)
{
    g_autoptr(GPtrArray) blocks = cp_ram_blocks();
    g_autoptr(GBytes) notes = cp_vcpus_notes();
    g_autoptr(GBytes) saved = NULL;
    g_autoptr(GBytes) vcpus = NULL;

    saved = cp_store_read_blob(store, to, CP_REGISTERS_MAP,
                               g_bytes_get_size(notes) + CP_BLOCK_SIZE, errp);
    vcpus = saved ? cp_store_read_blob(store, to, CP_VCPUS_MAP,
                                       cp_vm_cpus() * sizeof(CpVcpu), errp)
                  : NULL;
    if (!vcpus) {
        return false;
    }
    if (!same_vcpus(vcpus) || !g_bytes_equal(notes, saved)) {
        error_setg(errp, "the replay diverged: the registers differ");
        return false;
    }
    for (unsigned i = 0; i < blocks->len; i++) {
        if (!verify_block(store, from, to, blocks->pdata[i], errp)) {
            return false;
        }
    }
    return true;
}
