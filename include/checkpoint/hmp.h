/*
 * The handlers in HMP's command tables
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_HMP_H
#define CHECKPOINT_HMP_H

#include "qemu/readline.h"

void hmp_start_cp(Monitor *mon, const QDict *qdict);
void hmp_take_cp(Monitor *mon, const QDict *qdict);
void hmp_stop_cp(Monitor *mon, const QDict *qdict);
void hmp_load_cp(Monitor *mon, const QDict *qdict);
void hmp_set_cp(Monitor *mon, const QDict *qdict);
void hmp_set_cp_link(Monitor *mon, const QDict *qdict);
void hmp_log_cp_console(Monitor *mon, const QDict *qdict);
void hmp_run_to_cp(Monitor *mon, const QDict *qdict);
void hmp_cancel_run_to_cp(Monitor *mon, const QDict *qdict);
void hmp_replay_cp(Monitor *mon, const QDict *qdict);
void hmp_seek_cp(Monitor *mon, const QDict *qdict);
void hmp_leave_cp_replay(Monitor *mon, const QDict *qdict);
void hmp_info_cp_position(Monitor *mon, const QDict *qdict);
void hmp_info_cp(Monitor *mon, const QDict *qdict);
void hmp_info_cp_list(Monitor *mon, const QDict *qdict);

void start_cp_completion(ReadLineState *rs, int nb_args, const char *str);
void take_cp_completion(ReadLineState *rs, int nb_args, const char *str);
void seek_cp_completion(ReadLineState *rs, int nb_args, const char *str);
void load_cp_completion(ReadLineState *rs, int nb_args, const char *str);

#endif
