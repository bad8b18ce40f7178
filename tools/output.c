/*
 * Printing for a terminal: messages, tables, progress
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/error-report.h"
#include "output.h"

#define REDRAW_US (G_USEC_PER_SEC / 10)
#define BAR_WIDTH 30
#define ERASE_LINE "\r\033[K"

/* 0 while no progress is on show */
static int64_t progress_drawn_at;

static void G_GNUC_PRINTF(2, 0)
print_line(bool is_error, const char *fmt, va_list ap)
{
    g_autofree char *text = g_strdup_vprintf(fmt, ap);
    g_autofree char *line = printable(text, "");

    clear_progress();
    if (is_error) {
        fflush(stdout);
        error_report("%s", line);
    } else {
        puts(line);
    }
}

void say(const char *fmt, ...)
{
    va_list ap;

    va_start(ap, fmt);
    print_line(false, fmt, ap);
    va_end(ap);
}

void complain(const char *fmt, ...)
{
    va_list ap;

    va_start(ap, fmt);
    print_line(true, fmt, ap);
    va_end(ap);
}

void table_print(Table *table)
{
    g_autoptr(GString) text = g_string_new(NULL);

    table_format(table, text);
    clear_progress();
    fputs(text->str, stdout);
}

void show_progress(const char *what, uint64_t done, uint64_t total)
{
    static int terminal = -1;
    int64_t now = g_get_monotonic_time();
    double fraction = done < total ? (double)done / total : 1;
    char bar[BAR_WIDTH + 1] = "";

    if (terminal < 0) {
        terminal = isatty(STDERR_FILENO);
    }
    if (!terminal || now - progress_drawn_at < REDRAW_US) {
        return;
    }
    memset(bar, '#', fraction * BAR_WIDTH);
    fprintf(stderr, ERASE_LINE "%s [%-*s] %3d%%", what, BAR_WIDTH, bar,
            (int)(fraction * 100));
    progress_drawn_at = now;
}

void clear_progress(void)
{
    if (progress_drawn_at) {
        fputs(ERASE_LINE, stderr);
        progress_drawn_at = 0;
    }
}
