/*
 * Counting instructions in user mode and outside it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "metrics.h"

enum { USER, KERNEL, MODES };

static const char *const names[] = {
    [USER] = "user-instructions", [KERNEL] = "kernel-instructions", NULL
};

static struct qemu_plugin_scoreboard *board;

static qemu_plugin_u64 counter(int mode)
{
    return (qemu_plugin_u64) { board, mode * sizeof(uint64_t) };
}

static qemu_plugin_u64 present_counter(void)
{
    return counter(qemu_cp_plugin.host->in_user_mode() ? USER : KERNEL);
}

/* A block is translated for one privilege level. */
static void translate(qemu_plugin_id_t id, struct qemu_plugin_tb *tb)
{
    for (size_t i = 0; i < qemu_plugin_tb_n_insns(tb); i++) {
        qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(
            qemu_plugin_tb_get_insn(tb, i), QEMU_PLUGIN_INLINE_ADD_U64,
            present_counter(), 1);
    }
}

static void undo(unsigned int vcpu, uint64_t pc)
{
    qemu_plugin_u64_add(present_counter(), vcpu, -1);
}

static uint64_t value(int vcpu, int mode)
{
    return qemu_plugin_u64_get(counter(mode), vcpu);
}

void qemu_cp_plugin_report(bool goes_on)
{
    metrics_write();
    for (int vcpu = 0; vcpu < qemu_plugin_num_vcpus(); vcpu++) {
        qemu_plugin_u64_set(counter(USER), vcpu, 0);
        qemu_plugin_u64_set(counter(KERNEL), vcpu, 0);
    }
}

CpPlugin qemu_cp_plugin = { .undo = undo };

QEMU_PLUGIN_EXPORT int qemu_plugin_install(qemu_plugin_id_t id,
                                           const qemu_info_t *info, int argc,
                                           char **argv)
{
    if (!require_host("insn") || !parse_options("insn", argc, argv, NULL, 0)) {
        return -1;
    }
    board = qemu_plugin_scoreboard_new(MODES * sizeof(uint64_t));
    metrics_init("insn", names, value, info->system.max_vcpus);
    qemu_plugin_register_vcpu_tb_trans_cb(id, translate);
    report_at_exit(id);
    return 0;
}
