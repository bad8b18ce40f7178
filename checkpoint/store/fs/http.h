/*
 * What http.c is built on.  Any thread may call these.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_STORE_FS_HTTP_H
#define CP_STORE_FS_HTTP_H

#include "qemu/units.h"
#include "fs.h"

/* http-client.c.  No message has the URL's password or query. */

typedef struct CpHttp CpHttp;

/* Makes no request yet. */
CpHttp *cp_http_new(const char *url, Error **errp);
void cp_http_free(CpHttp *http);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(CpHttp, cp_http_free)

/* The URL without its secrets. */
const char *cp_http_url(CpHttp *http);

/*
 * These are as in CpFsOps, and retry after temporary failures.  *@version
 * changes whenever the file does, and is 0 if the server does not tell.
 */
int64_t cp_http_size(CpHttp *http, const char *name, Error **errp);
ssize_t cp_http_read(CpHttp *http, const char *name, void *buf, size_t size,
                     uint64_t offset, uint64_t *version, Error **errp);

/*
 * http-cache.c stores units of up to CP_CACHE_UNIT bytes, each under a tag that
 * should look random.  It may lose any of them at any time, but never gives
 * bytes that were not written under that tag.
 */

#define CP_CACHE_UNIT (256 * KiB)

typedef struct CpCache CpCache;

/* Fails only for a malformed setting. */
CpCache *cp_cache_new(Error **errp);
void cp_cache_free(CpCache *cache);
/* From now on, use only this process's memory, and not the shared file. */
void cp_cache_go_private(CpCache *cache);

/* Is a unit of full size listed under @tag?  Its bytes are not checked. */
bool cp_cache_has(CpCache *cache, uint64_t tag);
/* False unless it has the whole range, which must lie within a unit. */
bool cp_cache_read(CpCache *cache, uint64_t tag, void *buf, size_t size,
                   size_t offset);
void cp_cache_write(CpCache *cache, uint64_t tag, const void *data,
                    size_t size);
void cp_cache_forget(CpCache *cache, uint64_t tag);

/* Claim the fetching of a unit; false if another thread or process has. */
bool cp_cache_claim(CpCache *cache, uint64_t tag);
void cp_cache_release(CpCache *cache, uint64_t tag);

#endif
