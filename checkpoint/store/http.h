/*
 * Byte ranges of the files under a URL
 *
 * Any thread may call these.  No message has the URL's password or query.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_STORE_HTTP_H
#define CP_STORE_HTTP_H

#include "fs.h"

typedef struct CpHttp CpHttp;

/* Makes no request yet. */
CpHttp *cp_http_new(const char *url, Error **errp);
void cp_http_free(CpHttp *http);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(CpHttp, cp_http_free)

/* The URL without its secrets. */
const char *cp_http_url(CpHttp *http);

/*
 * These are as in CpFsOps, and retry what may be a passing failure.  *@version
 * changes whenever the file does, and is 0 if the server does not tell.
 */
int64_t cp_http_size(CpHttp *http, const char *name, Error **errp);
ssize_t cp_http_read(CpHttp *http, const char *name, void *buf, size_t size,
                     uint64_t offset, uint64_t *version, Error **errp);

/* fs-http.c.  Its identity is cp_http_url(). */
CpFs *cp_fs_http(const char *url, Error **errp);

#endif
