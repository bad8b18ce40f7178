/*
 * Reading what people type, in HMP and on the command line
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/store/store.h"
#include "qapi/error.h"
#include "words.h"

const char *const cp_start_keys[] = {
    "store", "interval", "count", "max-pause", "keep", "keep-within",
    "keep-minutely", "keep-hourly", "keep-daily", "compare-bytes",
    "recover", "hold-output", "member", "key-secret", "encrypt", "native", NULL
};

const char *const cp_start_flags[] = {
    "compare-bytes", "recover", "hold-output", "native", NULL
};

const char *const cp_take_keys[] = { "label", NULL };

const char *const cp_load_keys[] = {
    "store", "id", "label", "ago", "backing-dir", "lazy", "share-ram", "member",
    "disks", "key-secret", NULL
};

/* No key has a slash, so ./cpus=2.cp is a path. */
bool cp_word_has_key(const char *word)
{
    return word[strcspn(word, "/=")] == '=';
}

bool cp_word_is_store(const char *word)
{
    return strchr(word, '/') || cp_store_exists(word);
}

/* Do at most @edits insertions, deletions and changes turn @a into @b? */
static bool is_near(const char *a, const char *b, int edits)
{
    while (*a && g_ascii_tolower(*a) == *b) {
        a++;
        b++;
    }
    return (!*a && !*b) ||
           (edits && ((*a && is_near(a + 1, b, edits - 1)) ||
                      (*b && is_near(a, b + 1, edits - 1)) ||
                      (*a && *b && is_near(a + 1, b + 1, edits - 1))));
}

bool cp_check_store_word(const char *word, Error **errp)
{
    const char *meant = NULL;

    if (!*word || strpbrk(word, "./") ||
        g_file_test(word, G_FILE_TEST_IS_DIR)) {
        return true;
    }
    if (!word[strspn(word, "0123456789")]) {
        meant = "interval";
    }
    /* Skip the first key, since "store" is a fair name for a store. */
    for (const char *const *key = cp_start_keys + 1; *key && !meant; key++) {
        meant = is_near(word, *key, strlen(*key) > 6 ? 2 : 1) ? *key : NULL;
    }
    if (meant) {
        error_setg(errp, "Did you mean %s%s instead of '%s'? For a store of "
                   "that name, write store=%s", meant,
                   g_strv_contains(cp_start_flags, meant) ? "" : "=", word,
                   word);
    }
    return !meant;
}

bool cp_has_url(const char *text)
{
    return strstr(text, ":/");
}
