/*
 * What the Tab key offers for our HMP commands: keys, folders and labels
 *
 * The commands read their words as a shell does, and the monitor splits a line
 * in another way.  So the words are taken from the line itself, and what is
 * offered goes on in the kind of quotes that have been typed.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hmp.h"
#include "cp/checkpoint/engine/engine.h"
#include "cp/checkpoint/store/maintenance.h"
#include "cp/util/array.h"
#include "cp/util/text.h"
#include "qemu/cutils.h"
#include "words.h"

/* The line, up to the cursor */
typedef struct Line {
    ReadLineState *rs;
    GStrv before; /* the command, and the words that are finished */
    char *typed; /* the word at the cursor, as it stands there */
    size_t settled; /* its length without a backslash at its end */
    char quote[2]; /* the one that is open, if any */
    char *word; /* what it means so far */
} Line;

static void line_clear(Line *line)
{
    g_strfreev(line->before);
    g_free(line->typed);
    g_free(line->word);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Line, line_clear)

static bool line_read(Line *line, ReadLineState *rs)
{
    g_autofree char *text = g_strndup(rs->cmd_buf, rs->cmd_buf_index);
    g_autofree char *closed = NULL;
    char *start = text, *quote = line->quote;
    bool escaped = false;

    for (char *c = text; *c; c++) {
        if (escaped) {
            escaped = false;
        } else if (*c == '\\' && *quote != '\'') {
            escaped = true;
        } else if (*quote) {
            *quote = *c == *quote ? 0 : *quote;
        } else if (*c == '\'' || *c == '"') {
            *quote = *c;
        } else if (*c == ' ') {
            start = c + 1;
        }
    }
    line->rs = rs;
    line->typed = g_strdup(start);
    line->settled = strlen(start) - escaped;
    closed = g_strdup_printf("%.*s%s", (int)line->settled, start, quote);
    line->word = g_shell_unquote(closed, NULL);
    *start = 0;
    readline_set_completion_index(rs, strlen(line->typed));
    return line->word && g_shell_parse_argv(text, NULL, &line->before, NULL);
}

static void append_quoted(GString *out, const char *text, char quote)
{
    for (const char *c = text; *c; c++) {
        if (quote == '\'' && *c == '\'') {
            g_string_append(out, "'\\'");
        } else if (quote != '\'' && strchr(quote ? "\"\\" : " #'\"\\", *c)) {
            g_string_append_c(out, '\\');
        }
        g_string_append_c(out, *c);
    }
}

/* Offer @word if the typed one may become it.  Unless @whole, more follows. */
static void offer(Line *line, const char *word, bool whole)
{
    g_autoptr(GString) text = g_string_new_len(line->typed, line->settled);
    g_autofree char *safe = printable(word, "");
    const char *rest;

    /* The line is echoed, so nothing in it may steer the terminal. */
    if (strstart(word, line->word, &rest) && g_str_equal(safe, word)) {
        append_quoted(text, rest, *line->quote);
        g_string_append(text, whole ? line->quote : "");
        readline_add_completion_of(line->rs, line->typed, text->str);
    }
}

/* Offer the folders that the word, from its byte @skip on, may be a path to. */
static void offer_folders(Line *line, size_t skip)
{
    const char *word = line->word, *slash = strrchr(word + skip, '/');
    g_autofree char *head = g_strndup(word, slash ? slash + 1 - word : skip);
    g_autoptr(GDir) dir = g_dir_open(slash ? head + skip : ".", 0, NULL);
    const char *name;

    while (dir && (name = g_dir_read_name(dir))) {
        g_autofree char *path = g_strconcat(head, name, NULL);

        if (g_file_test(path + skip, G_FILE_TEST_IS_DIR)) {
            bool is_store = cp_store_exists(path + skip);
            g_autofree char *full = g_strconcat(path, is_store ? "" : "/",
                                                NULL);

            offer(line, full, is_store);
        }
    }
}

static void offer_paths(Line *line)
{
    const char *value;

    if (strstart(line->word, "store=", &value) ||
        strstart(line->word, "backing-dir=", &value)) {
        offer_folders(line, value - line->word);
    } else if (!line->before[1]) {
        offer_folders(line, 0);
    }
}

/* Unless a bare word @may_be_store, any label without a key can stand alone. */
static void offer_labels(Line *line, CpStore *store, bool may_be_store)
{
    bool keyed = g_str_has_prefix(line->word, "label=");
    /* The guest would have to wait for a web server. */
    g_autoptr(GArray) list =
        store && !cp_has_url(cp_store_path(store)) &&
        (keyed || !cp_word_has_key(line->word))
        ? cp_store_list(store, NULL) : NULL;

    if (!list) {
        return;
    }
    FOR_EACH_ELEMENT(const CpListed, listed, list) {
        g_autoptr(CpManifest) manifest =
            listed->labelled ? cp_store_get_listed(store, listed, NULL) : NULL;
        const char *label = manifest ? manifest->label : NULL;

        if (label && keyed) {
            g_autofree char *word = g_strconcat("label=", label, NULL);

            offer(line, word, true);
        } else if (label && !cp_word_has_key(label) &&
                   !(may_be_store && cp_word_is_store(label))) {
            offer(line, label, true);
        }
    }
}

/* This comes last. */
static void offer_keys(Line *line, const char *const *keys)
{
    ReadLineState *rs = line->rs;
    bool only_keys = !rs->nb_completions;

    for (; *keys; keys++) {
        g_autofree char *word = g_strconcat(*keys, "=", NULL);

        offer(line, word, false);
    }
    /* Type a lone key ourselves: readline would put a space after it. */
    if (only_keys && rs->nb_completions == 1) {
        g_autofree char *key = rs->completions[0];

        rs->nb_completions = 0;
        for (const char *c = key + strlen(line->typed); *c; c++) {
            readline_handle_byte(rs, *c);
        }
    }
}

/* The store that the finished words of a load-cp name, or NULL. */
static const char *named_store(const Line *line)
{
    const char *bare = NULL, *value;

    for (char **word = line->before + 1; *word; word++) {
        if (strstart(*word, "store=", &value)) {
            return value;
        }
        bare = bare ?: cp_word_has_key(*word) ? NULL : *word;
    }
    return bare;
}

void start_cp_completion(ReadLineState *rs, int nb_args, const char *str)
{
    g_auto(Line) line = {};

    if (line_read(&line, rs)) {
        offer_paths(&line);
        offer_keys(&line, cp_start_keys);
    }
}

void seek_cp_completion(ReadLineState *rs, int nb_args, const char *str)
{
    g_auto(Line) line = {};

    if (line_read(&line, rs) && !line.before[1]) {
        offer_labels(&line, cp_history.store, false);
    }
}

void take_cp_completion(ReadLineState *rs, int nb_args, const char *str)
{
    g_auto(Line) line = {};

    if (line_read(&line, rs) && !line.before[1]) {
        offer_labels(&line, cp_history.store, false);
        offer_keys(&line, cp_take_keys);
    }
}

void load_cp_completion(ReadLineState *rs, int nb_args, const char *str)
{
    g_autoptr(CpStore) named = NULL;
    g_auto(Line) line = {};
    CpStore *store = cp_history.store;
    const char *path;

    if (!line_read(&line, rs)) {
        return;
    }
    path = named_store(&line);
    if (path && (!store || cp_store_in_memory(store) ||
                 !g_str_equal(path, cp_store_path(store)))) {
        store = named = cp_has_url(path) ? NULL
                                         : cp_store_open(path, NULL, NULL);
    }
    offer_paths(&line);
    offer_labels(&line, store, !path);
    offer_keys(&line, cp_load_keys);
}
