/*
 * From a store's name to the place where its files are
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "http.h"
#include "internal.h"

/* In lower case; NULL for a folder, whose name may have a colon too. */
static const char *scheme_of(const char *path)
{
    const char *scheme = g_uri_peek_scheme(path);

    return scheme && g_str_has_prefix(path + strlen(scheme), "://") ? scheme
                                                                    : NULL;
}

CpStore *cp_store_open(const char *path, GBytes *secret, Error **errp)
{
    const char *scheme = scheme_of(path);
    CpFs *fs;

    if (!scheme) {
        fs = cp_fs_folder(path, false, errp);
        return fs ? cp_store_open_fs(fs, path, secret, errp) : NULL;
    }
    if (!g_str_equal(scheme, "http") && !g_str_equal(scheme, "https")) {
        error_setg(errp, "Cannot read a store through %s://; name a folder, or "
                   "an http:// or https:// URL", scheme);
        return NULL;
    }
    /* Messages get the URL without its password. */
    fs = cp_fs_http(path, errp);
    return fs ? cp_store_open_fs(fs, fs->identity, secret, errp) : NULL;
}

CpStore *cp_store_create(const char *path, GBytes *secret, Error **errp)
{
    CpFs *fs;

    if (!path) {
        return cp_store_create_fs(cp_fs_memory(), "memory", NULL, errp);
    }
    if (scheme_of(path)) {
        error_setg(errp, "A store at a URL can only be read; name a folder");
        return NULL;
    }
    if (secret && !g_bytes_get_size(secret)) {
        error_setg(errp, "The store's passphrase is empty; give one that is "
                   "hard to guess");
        return NULL;
    }
    fs = cp_fs_folder(path, true, errp);
    return fs ? cp_store_create_fs(fs, path, secret, errp) : NULL;
}

/* A URL can mean nothing else, and asking its server would block the caller. */
bool cp_store_exists(const char *path)
{
    g_autofree char *header = g_build_filename(path, CP_HEADER_FILE, NULL);
    g_autofree char *segments = g_build_filename(path, CP_SEGMENT_DIR, NULL);

    return scheme_of(path) || (g_file_test(header, G_FILE_TEST_IS_REGULAR) &&
                               g_file_test(segments, G_FILE_TEST_IS_DIR));
}
