/*
 * What has been fetched, kept for all the processes of a user
 *
 * The cache holds units of up to CP_CACHE_UNIT bytes, each under a tag that
 * should look random.  It may lose any of them at any time, but never gives
 * bytes that were not written under that tag.  Any thread may call these.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_STORE_CACHE_H
#define CP_STORE_CACHE_H

#include "qemu/units.h"

#define CP_CACHE_UNIT (256 * KiB)

typedef struct CpCache CpCache;

/* Fails only for a malformed setting. */
CpCache *cp_cache_new(Error **errp);
void cp_cache_free(CpCache *cache);
/* From now on, leave the shared file alone. */
void cp_cache_go_private(CpCache *cache);

/* Does it seem to have all of a full unit? */
bool cp_cache_has(CpCache *cache, uint64_t tag);
/* False unless it has the whole range, which must lie within a unit. */
bool cp_cache_read(CpCache *cache, uint64_t tag, void *buf, size_t size,
                   size_t offset);
void cp_cache_write(CpCache *cache, uint64_t tag, const void *data,
                    size_t size);
void cp_cache_forget(CpCache *cache, uint64_t tag);

/* Tell other threads and processes of a fetch; false if one is at it. */
bool cp_cache_claim(CpCache *cache, uint64_t tag);
void cp_cache_release(CpCache *cache, uint64_t tag);

#endif
