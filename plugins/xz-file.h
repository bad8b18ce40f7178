/*
 * A file that is compressed as it is written, into one xz stream
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef PLUGINS_XZ_FILE_H
#define PLUGINS_XZ_FILE_H

#include "common.h"

typedef struct XzFile XzFile;

/* As with create_file(), a failure ends QEMU.  @name must outlast the file. */
XzFile *xz_create(const char *name);
/* @size is at most a page. */
void xz_write(XzFile *xz, const void *data, size_t size);
void xz_close(XzFile *xz);

#endif
