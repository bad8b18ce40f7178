/*
 * Counting cache misses
 *
 * An access counts for the line of its first byte, and a miss in a shared level
 * for the vCPU that made it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "cache.h"

#define SETTINGS_NAME "cache.settings"

uint64_t counting = 1;

static uint64_t *accesses; /* of data, for each vCPU */
static bool run_to_cp_began;
/* Outside run-to-cp, each vCPU may have a thread. */
static bool threaded;
static GMutex lock;

static inline void touch(unsigned int vcpu, int side, uint64_t address)
{
    if (threaded) {
        g_mutex_lock(&lock);
    }
    model_access(vcpu, side, address);
    if (threaded) {
        g_mutex_unlock(&lock);
    }
}

static void fetch(unsigned int vcpu, void *address)
{
    touch(vcpu, CODE, (uintptr_t)address);
}

static void access_data(unsigned int vcpu, qemu_plugin_meminfo_t info,
                        uint64_t virtual, void *unused)
{
    struct qemu_plugin_hwaddr *where = qemu_plugin_get_hwaddr(info, virtual);

    if (where && !qemu_plugin_hwaddr_is_io(where)) {
        accesses[vcpu] += counting;
        touch(vcpu, DATA, qemu_plugin_hwaddr_phys_addr(where));
    }
}

/*
 * A stock QEMU does not tell where code is in the guest's RAM.  Its address in
 * the host is as unique, and has the same low bits, which choose the set.
 */
static uint64_t code_address(const struct qemu_plugin_insn *insn)
{
    uint64_t virtual = qemu_plugin_insn_vaddr(insn);

    if (qemu_cp_plugin.host) {
        return qemu_cp_plugin.host->physical_address(virtual);
    }
    return (uintptr_t)qemu_plugin_insn_haddr(insn) ?: virtual;
}

/*
 * Fetch once for each line that the block covers.  A repeated fetch would hit
 * and change nothing, so the counts do not depend on where TCG ends its blocks.
 */
static void translate(qemu_plugin_id_t id, struct qemu_plugin_tb *tb)
{
    size_t count = qemu_plugin_tb_n_insns(tb);
    uint64_t previous = NO_LINE;

    for (size_t i = 0; i < count; i++) {
        struct qemu_plugin_insn *insn = qemu_plugin_tb_get_insn(tb, i);
        uint64_t line = qemu_plugin_insn_vaddr(insn) >>
                        model.smallest_line_bits;

        if (line != previous) {
            qemu_plugin_register_vcpu_insn_exec_cb(
                insn, fetch, QEMU_PLUGIN_CB_NO_REGS,
                (void *)(uintptr_t)code_address(insn));
            previous = line;
        }
        qemu_plugin_register_vcpu_mem_cb(insn, access_data,
                                         QEMU_PLUGIN_CB_NO_REGS,
                                         QEMU_PLUGIN_MEM_RW, NULL);
    }
}

static void begin(bool warm_up)
{
    counting = !warm_up;
    threaded = false;
    run_to_cp_began = true;
    if (counting) {
        state_begin();
    }
}

static uint64_t value(int vcpu, int index)
{
    const Metric *metric = &g_array_index(model.metrics, Metric, index);
    uint64_t sum = 0;

    if (!metric->level) {
        return accesses[vcpu];
    }
    for (int side = 0; side < SIDES; side++) {
        if (metric->sides[side]) {
            sum += metric->level->sides[vcpu * SIDES + side].misses;
        }
    }
    return sum;
}

void qemu_cp_plugin_report(bool goes_on)
{
    FILE *file = create_file(SETTINGS_NAME);

    fputs(model.settings->str, file);
    close_file(file, SETTINGS_NAME);
    metrics_write();
    model_clear_counts();
    memset(accesses, 0, model.vcpus * sizeof(*accesses));
    if (goes_on) {
        state_split();
        return;
    }
    if (run_to_cp_began) {
        state_write();
    }
    state_clear();
    model_empty();
}

CpPlugin qemu_cp_plugin = { .begin = begin };

QEMU_PLUGIN_EXPORT int qemu_plugin_install(qemu_plugin_id_t id,
                                           const qemu_info_t *info, int argc,
                                           char **argv)
{
    model.vcpus = info->system.max_vcpus;
    if (!model_parse(argc, argv)) {
        return -1;
    }
    threaded = model.vcpus > 1;
    accesses = g_new0(uint64_t, model.vcpus);
    state_clear();
    metrics_init("cache", (const char *const *)model.names->pdata, value,
                 model.vcpus);
    qemu_plugin_register_vcpu_tb_trans_cb(id, translate);
    report_at_exit(id);
    return 0;
}
