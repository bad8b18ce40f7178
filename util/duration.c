/*
 * Lengths of time, as people write them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "duration.h"

#define DAYS_MAX 1000000

typedef struct Unit {
    const char *name;
    int64_t us;
} Unit;

static const Unit units[] = {
    { "d", G_TIME_SPAN_DAY },
    { "h", G_TIME_SPAN_HOUR },
    { "m", G_TIME_SPAN_MINUTE },
    { "s", G_TIME_SPAN_SECOND },
    { "ms", G_TIME_SPAN_MILLISECOND },
    { NULL },
};

/* The unit, from @unit on, that *@text starts with, which is then skipped. */
static const Unit *take_unit(const char **text, const Unit *unit)
{
    size_t length = strspn(*text, G_CSET_a_2_z);

    for (; unit->name; unit++) {
        if (strlen(unit->name) == length && strstart(*text, unit->name, text)) {
            return unit;
        }
    }
    return NULL;
}

bool cp_duration_parse(const char *option, const char *text, bool may_be_zero,
                       int64_t *us, Error **errp)
{
    const char *at = text;
    const Unit *unit = units;

    *us = 0;
    do {
        bool is_number = g_ascii_isdigit(*at);
        uint64_t count;

        /* A number that is too large becomes UINT64_MAX. */
        qemu_strtou64(at, &at, 10, &count);
        /* Only ever smaller units, or restic's 1m7d would pass for minutes. */
        unit = is_number ? take_unit(&at, unit) : NULL;
        if (!unit) {
            error_setg(errp, "%s takes a whole number with ms, s, m, h or d, "
                       "as in 90s or 1h30m, not '%s'", option, text);
            return false;
        }
        if (count > (DAYS_MAX * G_TIME_SPAN_DAY - *us) / unit->us) {
            error_setg(errp, "%s must be at most %dd", option, DAYS_MAX);
            return false;
        }
        *us += count * unit->us;
        unit++;
    } while (*at);
    if (!*us && !may_be_zero) {
        error_setg(errp, "%s must be at least 1ms", option);
        return false;
    }
    return true;
}

char *cp_duration_format(int64_t us)
{
    GString *text = g_string_new(us < G_TIME_SPAN_MILLISECOND ? "0s" : "");

    for (const Unit *unit = units; unit->name; unit++) {
        if (us >= unit->us) {
            g_string_append_printf(text, "%" PRId64 "%s", us / unit->us,
                                   unit->name);
            us %= unit->us;
        }
    }
    return g_string_free(text, false);
}
