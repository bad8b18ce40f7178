/*
 * Reading what people type, in HMP and on the command line
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_MONITOR_WORDS_H
#define CP_MONITOR_WORDS_H

/* The arguments of start-cp, and those of them that may stand for key=on */
extern const char *const cp_start_keys[];
extern const char *const cp_start_flags[];
extern const char *const cp_take_keys[];
extern const char *const cp_load_keys[];

/* Is it key=value, and not a bare word? */
bool cp_word_has_key(const char *word);
/* Alone after load-cp, does this bare @word mean a store, and not a label? */
bool cp_word_is_store(const char *word);

/* Refuse a bare @word that would make a new store, but looks like a typo. */
bool cp_check_store_word(const char *word, Error **errp);
/* No message may repeat such @text, since it may hold a password. */
bool cp_has_url(const char *text);

#endif
