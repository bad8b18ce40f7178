/*
 * A quick measure of how widely a program's data is spread
 *
 * The same code can miss rarely at one time and always at another, which no
 * basic-block vector shows.  So each access is looked up in a few tables of the
 * latest addresses, and counted where it is new.  That models no real cache.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "metrics.h"

#define LINE_BITS 6
#define PAGE_BITS 12

enum { NEAR_LINES, FAR_LINES, PAGES, TABLES };

static const char *const names[] = {
    [NEAR_LINES] = "new-in-32K",
    [FAR_LINES] = "new-in-2M",
    [PAGES] = "new-pages-in-16M",
    NULL
};

typedef struct Tables {
    uint64_t counts[TABLES];
    uint32_t near_lines[(32 << 10) >> LINE_BITS];
    uint32_t far_lines[(2 << 20) >> LINE_BITS];
    uint32_t pages[(16 << 20) >> PAGE_BITS];
} Tables;

static Tables *tables; /* for each vCPU */
static int vcpus;

/* An entry that was empty says nothing, since a job may just have begun. */
static inline bool is_new(uint32_t *table, size_t size, uint32_t key)
{
    uint32_t old = table[key % size];

    table[key % size] = key;
    return old && old != key;
}

#define IS_NEW(table, key) is_new(table, G_N_ELEMENTS(table), key)

static void access_data(unsigned int vcpu, qemu_plugin_meminfo_t info,
                        uint64_t address, void *unused)
{
    Tables *t = &tables[vcpu];

    if (IS_NEW(t->near_lines, address >> LINE_BITS)) {
        t->counts[NEAR_LINES]++;
        t->counts[FAR_LINES] += IS_NEW(t->far_lines, address >> LINE_BITS);
        t->counts[PAGES] += IS_NEW(t->pages, address >> PAGE_BITS);
    }
}

static void translate(qemu_plugin_id_t id, struct qemu_plugin_tb *tb)
{
    for (size_t i = 0; i < qemu_plugin_tb_n_insns(tb); i++) {
        qemu_plugin_register_vcpu_mem_cb(qemu_plugin_tb_get_insn(tb, i),
                                         access_data, QEMU_PLUGIN_CB_NO_REGS,
                                         QEMU_PLUGIN_MEM_RW, NULL);
    }
}

static uint64_t value(int vcpu, int table)
{
    return tables[vcpu].counts[table];
}

void qemu_cp_plugin_report(bool goes_on)
{
    metrics_write();
    for (Tables *t = tables; t < tables + vcpus; t++) {
        memset(t, 0, goes_on ? sizeof(t->counts) : sizeof(*t));
    }
}

CpPlugin qemu_cp_plugin;

QEMU_PLUGIN_EXPORT int qemu_plugin_install(qemu_plugin_id_t id,
                                           const qemu_info_t *info, int argc,
                                           char **argv)
{
    if (!parse_options("reuse", argc, argv, NULL, 0)) {
        return -1;
    }
    vcpus = info->system.max_vcpus;
    tables = g_new0(Tables, vcpus);
    metrics_init("reuse", names, value, vcpus);
    qemu_plugin_register_vcpu_tb_trans_cb(id, translate);
    report_at_exit(id);
    return 0;
}
