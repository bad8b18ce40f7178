/*
 * What our plugins share
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef PLUGINS_COMMON_H
#define PLUGINS_COMMON_H

#include <stdio.h>
#include "qemu/qemu-plugin.h"
#include "cp-plugin.h"

#define INSN_SIZE_MAX 15

/* Each plugin defines this. */
extern QEMU_PLUGIN_EXPORT CpPlugin qemu_cp_plugin;

typedef struct Number {
    const char *name;
    uint64_t value;
} Number;

/* Set @options from NAME=VALUE, which may end in K, M or G; or complain. */
bool parse_options(const char *plugin, int argc, char **argv, Number *options,
                   int count);

/* Complains if this is a stock QEMU, which tells a plugin too little. */
bool require_host(const char *plugin);

/* Have qemu_cp_plugin_report(), which each plugin defines, called then too. */
void report_at_exit(qemu_plugin_id_t id);

/* Files go to the current folder.  A failure ends QEMU with status 1. */
FILE *create_file(const char *name);
void close_file(FILE *file, const char *name);
void fail_to_write(const char *name);

/* While @insn is being translated: is it a jump, a call or a return? */
bool is_branch(const struct qemu_plugin_insn *insn);

#endif
