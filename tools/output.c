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

static bool on_terminal(void)
{
    static int terminal = -1;

    if (terminal < 0) {
        terminal = isatty(STDERR_FILENO);
    }
    return terminal;
}

/* If the line is due to be drawn anew, erase it. */
static bool redraw(void)
{
    int64_t now = g_get_monotonic_time();

    if (!on_terminal() || now - progress_drawn_at < REDRAW_US) {
        return false;
    }
    fputs(ERASE_LINE, stderr);
    progress_drawn_at = now;
    return true;
}

void show_progress(const char *what, uint64_t done, uint64_t total)
{
    double fraction = done < total ? (double)done / total : 1;
    char bar[BAR_WIDTH + 1] = "";

    if (redraw()) {
        memset(bar, '#', fraction * BAR_WIDTH);
        fprintf(stderr, "%s [%-*s] %3d%%", what, BAR_WIDTH, bar,
                (int)(fraction * 100));
    }
}

bool show_status(const char *text)
{
    if (redraw()) {
        fputs(text, stderr);
    }
    return on_terminal();
}

void clear_progress(void)
{
    if (progress_drawn_at) {
        fputs(ERASE_LINE, stderr);
        progress_drawn_at = 0;
    }
}
