/*
 * Lengths of time, as people write them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_UTIL_DURATION_H
#define CP_UTIL_DURATION_H

/*
 * Read whole numbers with the units ms, s, m, h or d, as in "90s" or "1h30m".
 * An error names the @option that was given @text.
 */
bool cp_duration_parse(const char *option, const char *text, bool may_be_zero,
                       int64_t *us, Error **errp);
/* The same form, cut to milliseconds.  @us must not be negative. */
char *cp_duration_format(int64_t us);

#endif
