/*
 * Data that the clones of a checkpoint have in common, in sealed memfds
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_RAM_COMMON_H
#define CP_RAM_COMMON_H

#include "cp/checkpoint/engine/load.h"
#include "handover.h"

/* A text that is the same only for the same checkpoint of the same store */
char *cp_common_subject(const CpLoad *load);

typedef bool CpCommonFill(void *opaque, int fd, Error **errp);

/*
 * Get the file @name from another process, or else make it with @fill.  Without
 * a result, @errp is set if that has failed, and @refusal for any other cause.
 */
CpHandover *cp_common_get(const char *name, uint64_t size, CpCommonFill *fill,
                          void *opaque, Error **refusal, Error **errp);
/* For a CpCommonFill, and any thread. */
bool cp_common_write(int fd, const void *data, size_t size, off_t offset,
                     Error **errp);

/* As cp_store_read_blob(), but with share-ram, clones share a large one. */
GBytes *cp_common_blob(const CpLoad *load, const char *name, size_t limit,
                       Error **errp);

#endif
