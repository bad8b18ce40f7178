/*
 * Text and tables for people
 *
 * Labels and names come from a store, which may be someone else's.  Tables
 * escape them, so that they cannot steer a terminal.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_UTIL_TEXT_H
#define CP_UTIL_TEXT_H

/* Functions that return text leave it to the caller to free. */

/* @text with escapes for unprintable characters, except those in @allowed. */
char *printable(const char *text, const char *allowed);
char *format_size(uint64_t bytes);
/* "1 disk", "2 disks" */
char *format_count(uint64_t count, const char *noun);
char *format_local_time(int64_t time_us);
/* In UTC, as ISO 8601 has it. */
char *format_iso_time(int64_t time_us);

/* Tables */

typedef struct Table Table;

/* @columns has an 'l' or an 'r' for each column, which says how to align it. */
Table *table_new(const char *columns);
void table_free(Table *table);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Table, table_free)

/* Cells fill the rows from left to right. */
void table_add(Table *table, const char *fmt, ...) G_GNUC_PRINTF(2, 3);
/* The same, and free @text. */
void table_take(Table *table, char *text);
/* Add a cell for each item of the comma-separated @cells. */
void table_add_list(Table *table, const char *cells);
/* Append its lines to @out. */
void table_format(Table *table, GString *out);

#endif
