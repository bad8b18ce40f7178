/*
 * Counting how often each instruction runs, for basic-block vectors
 *
 * We do not count TCG's blocks, which a timer or an interval's end may cut
 * anywhere.  qemu-lab joins instructions into blocks once it has all intervals.
 *
 * bbv.counts has three little-endian 64-bit integers for each address: itself,
 * its count, and 1 if a branch has been there.  They are in no order.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "common.h"

#define FILE_NAME "bbv.counts"
#define BOARD_SITES 4096

typedef struct Site {
    uint64_t address; /* first, since it is the key in @sites */
    qemu_plugin_u64 count;
    qemu_plugin_u64 branch;
} Site;

/* Count a block's instructions all at its last, and none if it ends early. */
static Number rough = { "rough", 0 };
static GHashTable *sites;
static GMutex sites_lock; /* outside run-to-cp, each vCPU may have a thread */

static Site *site_at(uint64_t address)
{
    static struct qemu_plugin_scoreboard *board;
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&sites_lock);
    Site *site = g_hash_table_lookup(sites, &address);
    size_t index = g_hash_table_size(sites) % BOARD_SITES;

    if (!site) {
        if (index == 0) {
            board = qemu_plugin_scoreboard_new(BOARD_SITES * 2 *
                                               sizeof(uint64_t));
        }
        site = g_new0(Site, 1);
        site->address = address;
        site->count.score = site->branch.score = board;
        site->count.offset = 2 * index * sizeof(uint64_t);
        site->branch.offset = site->count.offset + sizeof(uint64_t);
        g_hash_table_add(sites, site);
    }
    return site;
}

static void translate(qemu_plugin_id_t id, struct qemu_plugin_tb *tb)
{
    size_t count = qemu_plugin_tb_n_insns(tb);

    for (size_t i = rough.value ? count - 1 : 0; i < count; i++) {
        struct qemu_plugin_insn *insn = qemu_plugin_tb_get_insn(tb, i);
        Site *site = site_at(qemu_plugin_insn_vaddr(insn));

        qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(
            insn, QEMU_PLUGIN_INLINE_ADD_U64, site->count,
            rough.value ? count : 1);
        /* Mark it only if it runs: what is merely translated can vary. */
        if (i + 1 == count && is_branch(insn)) {
            qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(
                insn, QEMU_PLUGIN_INLINE_STORE_U64, site->branch, 1);
        }
    }
}

static void undo(unsigned int vcpu, uint64_t pc)
{
    if (!rough.value) {
        qemu_plugin_u64_add(site_at(pc)->count, vcpu, -1);
    }
}

static void write_and_clear(void *key, void *value, void *file)
{
    const Site *site = key;
    uint64_t record[] = {
        site->address, qemu_plugin_u64_sum(site->count),
        qemu_plugin_u64_sum(site->branch) != 0
    };

    if (record[1] || record[2]) {
        fwrite(record, sizeof(record), 1, file);
        for (int vcpu = 0; vcpu < qemu_plugin_num_vcpus(); vcpu++) {
            qemu_plugin_u64_set(site->count, vcpu, 0);
            qemu_plugin_u64_set(site->branch, vcpu, 0);
        }
    }
}

void qemu_cp_plugin_report(bool goes_on)
{
    FILE *file = create_file(FILE_NAME);

    g_hash_table_foreach(sites, write_and_clear, file);
    close_file(file, FILE_NAME);
}

CpPlugin qemu_cp_plugin = { .undo = undo };

QEMU_PLUGIN_EXPORT int qemu_plugin_install(qemu_plugin_id_t id,
                                           const qemu_info_t *info, int argc,
                                           char **argv)
{
    if (!require_host("bbv") || !parse_options("bbv", argc, argv, &rough, 1)) {
        return -1;
    }
    sites = g_hash_table_new(g_int64_hash, g_int64_equal);
    qemu_plugin_register_vcpu_tb_trans_cb(id, translate);
    report_at_exit(id);
    return 0;
}
