/*
 * What qemu-cp shows to people
 *
 * Labels and names come from a store, which may be someone else's.  All that
 * prints here escapes them, so that they cannot steer a terminal.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef TOOLS_OUTPUT_H
#define TOOLS_OUTPUT_H

#include "cp/checkpoint/store/maintenance.h"
#include "cp/util/text.h"

/* A line on stdout. */
void say(const char *fmt, ...) G_GNUC_PRINTF(1, 2);
/* A line on stderr. */
void complain(const char *fmt, ...) G_GNUC_PRINTF(1, 2);

/* One line on stderr, if that is a terminal, which later output replaces. */
CpProgressFunc show_progress;
/* The same with any @text.  Returns false if stderr is no terminal. */
bool show_status(const char *text);
void clear_progress(void);

/* On stdout. */
void table_print(Table *table);

#endif
