/*
 * The largest machine that a checkpoint may be of
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_LIMITS_H
#define CHECKPOINT_LIMITS_H

#include "qemu/units.h"

/* The staging area numbers pages with 32 bits. */
#define CP_RAM_LIMIT (4 * TiB)
/* A writable drive has two bitmaps, of 32 MiB for each TiB. */
#define CP_DISK_LIMIT (64 * TiB)
/* A manifest, which names them, is one chunk. */
#define CP_DRIVES_LIMIT 256

#endif
