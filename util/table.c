/*
 * Tables whose columns line up, whatever is in the cells
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "text.h"

#define GUTTER 2

struct Table {
    const char *columns;
    size_t count; /* of columns */
    GPtrArray *cells;
    int widths[];
};

Table *table_new(const char *columns)
{
    Table *table = g_malloc0(sizeof(Table) + strlen(columns) * sizeof(int));

    table->columns = columns;
    table->count = strlen(columns);
    table->cells = g_ptr_array_new_with_free_func(g_free);
    return table;
}

void table_free(Table *table)
{
    g_ptr_array_unref(table->cells);
    g_free(table);
}

/* How many of a terminal's columns @text takes. */
static int width_of(const char *text)
{
    int width = 0;

    for (; *text; text = g_utf8_next_char(text)) {
        gunichar c = g_utf8_get_char(text);

        if (!g_unichar_iszerowidth(c)) {
            width += g_unichar_iswide(c) ? 2 : 1;
        }
    }
    return width;
}

void table_take(Table *table, char *text)
{
    int *width = &table->widths[table->cells->len % table->count];
    char *cell = printable(text, "");

    *width = MAX(*width, width_of(cell));
    g_ptr_array_add(table->cells, cell);
    g_free(text);
}

void table_add(Table *table, const char *fmt, ...)
{
    va_list ap;

    va_start(ap, fmt);
    table_take(table, g_strdup_vprintf(fmt, ap));
    va_end(ap);
}

void table_add_list(Table *table, const char *cells)
{
    g_auto(GStrv) items = g_strsplit(cells, ",", 0);

    for (char **item = items; *item; item++) {
        table_add(table, "%s", *item);
    }
}

void table_format(Table *table, GString *out)
{
    /* Spaces are owed until a cell follows, so that none end a line. */
    int owed = 0;

    assert(table->cells->len % table->count == 0);
    for (unsigned i = 0; i < table->cells->len; i++) {
        const char *cell = table->cells->pdata[i];
        size_t column = i % table->count;
        int padding = table->widths[column] - width_of(cell);
        bool right = table->columns[column] == 'r';

        owed += right ? padding : 0;
        if (*cell) {
            g_string_append_printf(out, "%*s%s", owed, "", cell);
            owed = 0;
        }
        owed += GUTTER + (right ? 0 : padding);
        if (column == table->count - 1) {
            g_string_append_c(out, '\n');
            owed = 0;
        }
    }
}
