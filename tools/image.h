/*
 * Disk image files, for qemu-cp
 *
 * A store may be someone else's, and so may an image that came with it.  So
 * only plain files are opened, in a format that is never probed for, and one
 * counts only if its digest is right.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef TOOLS_IMAGE_H
#define TOOLS_IMAGE_H

#include "qapi/qapi-types-checkpoint-machine.h"

/*
 * What @wanted describes, from @dir, which may be NULL, or from where it was.
 * It stays open, with writers kept off, until the program ends.
 */
BlockBackend *image_find(const CpBacking *wanted, const char *dir,
                         Error **errp);
/* Is the file @st one that image_find() may need? */
bool image_needs(const CpBacking *wanted, const char *dir,
                 const struct stat *st);

/* Make the file at the absolute @path an empty qcow2 image, and open that. */
BlockBackend *image_create(const char *path, uint64_t size, Error **errp);

#endif
