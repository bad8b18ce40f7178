/*
 * From a store's name to the place where its files are
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

CpStore *cp_store_open(const char *path, Error **errp)
{
    CpFs *fs = cp_fs_folder(path, false, errp);

    return fs ? cp_store_open_fs(fs, path, errp) : NULL;
}

CpStore *cp_store_create(const char *path, Error **errp)
{
    CpFs *fs = cp_fs_folder(path, true, errp);

    return fs ? cp_store_create_fs(fs, path, errp) : NULL;
}

bool cp_store_exists(const char *path)
{
    g_autofree char *header = g_build_filename(path, CP_HEADER_FILE, NULL);

    return g_file_test(header, G_FILE_TEST_EXISTS);
}
