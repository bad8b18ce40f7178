/*
 * Disk image files, for qemu-cp
 *
 * format/backing.h says which files may be opened on a store's word.  An image
 * is accepted only if its digest is right.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef TOOLS_IMAGE_H
#define TOOLS_IMAGE_H

#include "qapi/qapi-types-checkpoint-machine.h"

/* Start the block layer, as the functions below do by themselves. */
void image_init(void);
/*
 * Call this before the others.  Backing images are looked for in @dir first,
 * and @key is the passphrase of encrypted ones.  Either may be NULL.
 */
void image_configure(const char *dir, GBytes *key);

/* The image stays open, with writers kept off, until the program ends. */
BlockBackend *image_find(const CpBacking *wanted, Error **errp);
/*
 * Is the file @st one that image_find() may need?  *@hidden is set if there is
 * an image whose chain could not be followed.
 */
bool image_needs(const CpBacking *wanted, const struct stat *st, bool *hidden);

/* Does the file start as an encrypted image does?  Nothing is parsed. */
bool image_is_encrypted(const char *path);

/*
 * Make the file at the absolute @path an empty image, and open that.  With a
 * @key, @format must be qcow2, and it is encrypted with LUKS.
 */
BlockBackend *image_create(const char *path, const char *format, uint64_t size,
                           GBytes *key, Error **errp);

#endif
