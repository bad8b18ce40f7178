/*
 * What the ways of reading chunks share
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_STORE_CHUNK_H
#define CP_STORE_CHUNK_H

#include "internal.h"

/* chunk.c */

/* As cp_segment_get(), but the error for a missing file names the chunk. */
CpSegment *cp_chunk_segment(CpStore *store, CpRef ref, Error **errp);
bool cp_entry_is_sound(const CpChunkEntry *entry, int depth_max);
/*
 * Returns the decoded size, or -1 unless the bytes are those that were put.
 * May overwrite @data.
 */
ssize_t cp_chunk_decode(CpStore *store, CpRef ref, CpChunkEntry entry,
                        void *data, const void *source, void *out, size_t room);
/* The same in its two steps.  The first gives NULL data if it fails. */
CpEncoded cp_chunk_unseal(CpStore *store, CpRef ref, CpChunkEntry entry,
                          void *data);
ssize_t cp_chunk_expand(CpStore *store, const CpEncoded *chunk,
                        const void *source, void *out, size_t room);

/* gather.c */

typedef enum CpGathered {
    CP_GATHER_DONE,
    CP_GATHER_DOUBTFUL, /* something is stale or damaged: read one at a time */
    CP_GATHER_FAILED, /* a file could not be read; only this sets the error */
} CpGathered;

/* Leaves the places of CP_REF_ZERO in @buf untouched. */
CpGathered cp_gather(CpStore *store, const CpRef *refs, size_t count, void *buf,
                     Error **errp);

#endif
