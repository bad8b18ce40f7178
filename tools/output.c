/*
 * Text for a terminal: escapes, units, messages, progress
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

static bool is_printable(gunichar c)
{
    GUnicodeType type = g_unichar_type(c);

    /* The format characters include those that reverse the text's direction. */
    return type != G_UNICODE_CONTROL && type != G_UNICODE_FORMAT &&
           type != G_UNICODE_LINE_SEPARATOR &&
           type != G_UNICODE_PARAGRAPH_SEPARATOR;
}

char *printable(const char *text, const char *allowed)
{
    GString *out = g_string_new(NULL);

    while (*text) {
        gunichar c = g_utf8_get_char_validated(text, -1);
        bool valid = g_unichar_validate(c);

        if (valid && (is_printable(c) || strchr(allowed, *text))) {
            g_string_append_unichar(out, c);
        } else if (valid && c > 0x7f) {
            g_string_append_printf(out, "\\u{%x}", c);
        } else {
            g_string_append_printf(out, "\\x%02x", (uint8_t)*text);
        }
        text = valid ? g_utf8_next_char(text) : text + 1;
    }
    return g_string_free(out, false);
}

char *format_size(uint64_t bytes)
{
    /* GLib's space before the unit is a no-break one, which grep would miss. */
    g_autofree char *text = g_format_size_full(bytes, G_FORMAT_SIZE_IEC_UNITS);

    return g_utf8_normalize(text, -1, G_NORMALIZE_ALL);
}

char *format_count(uint64_t count, const char *noun)
{
    return g_strdup_printf("%" PRIu64 " %s%s", count, noun,
                           count == 1 ? "" : "s");
}

char *format_local_time(int64_t time_us)
{
    g_autoptr(GDateTime) time =
        g_date_time_new_from_unix_local(time_us / G_USEC_PER_SEC);

    return time ? g_date_time_format(time, "%F %T") : g_strdup("?");
}

char *format_iso_time(int64_t time_us)
{
    g_autoptr(GDateTime) epoch = g_date_time_new_from_unix_utc(0);
    g_autoptr(GDateTime) time = g_date_time_add(epoch, time_us);

    return time ? g_date_time_format(time, "%FT%T.%fZ") : g_strdup("");
}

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
