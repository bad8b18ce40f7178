/*
 * Text for a terminal: escapes and units
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "text.h"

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
