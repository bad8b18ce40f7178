/*
 * The store's access to its files
 *
 * Errors name the file, and leave errno set.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_STORE_FILE_H
#define CP_STORE_FILE_H

#include "fs.h"

typedef struct CpFile {
    const CpFsOps *ops;
    void *handle;
    char *path; /* for messages */
} CpFile;

/* A file must be closed before its store is. */
CpFile *cp_file_open(CpStore *store, const char *name, int flags, Error **errp);
void cp_file_close(CpFile *file);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(CpFile, cp_file_close)

int64_t cp_file_size(CpFile *file, Error **errp);
/* Returns less than @size at the end of the file, and zeros the rest. */
ssize_t cp_file_read_some(CpFile *file, void *buf, size_t size, uint64_t offset,
                          Error **errp);
/* The end of the file is an error here, ENODATA. */
bool cp_file_read(CpFile *file, void *buf, size_t size, uint64_t offset,
                  Error **errp);
bool cp_file_write(CpFile *file, const void *buf, size_t size, uint64_t offset,
                   Error **errp);
bool cp_file_sync(CpFile *file, Error **errp);
/* Other hosts see the writes after this, though a crash may lose them. */
bool cp_file_flush(CpFile *file, Error **errp);
/* The lock lasts until @file closes. */
bool cp_file_lock(CpFile *file, int type, uint64_t byte, bool wait,
                  Error **errp);
/* Give @name these contents, or leave it.  Durable after a cp_dir_sync(). */
bool cp_file_replace(CpStore *store, const char *name, const void *data,
                     size_t size, Error **errp);

bool cp_dir_make(CpStore *store, const char *name, Error **errp);
bool cp_dir_sync(CpStore *store, const char *name, Error **errp);
GPtrArray *cp_dir_list(CpStore *store, const char *name, Error **errp);
bool cp_dir_rename(CpStore *store, const char *from, const char *to,
                   Error **errp);
bool cp_dir_remove(CpStore *store, const char *name, Error **errp);

static inline bool cp_errno_is_full(int err)
{
    return err == ENOSPC || err == EDQUOT || err == EFBIG;
}

/* queue.c: background writes.  @file and @buf must last until the next wait. */

typedef struct CpWriteQueue CpWriteQueue;

CpWriteQueue *cp_write_queue_new(CpStore *store);
void cp_write_queue_free(CpWriteQueue *queue);
bool cp_write_queue_uses_io_uring(CpWriteQueue *queue);
void cp_write_queue_add(CpWriteQueue *queue, CpFile *file, const void *buf,
                        size_t size, uint64_t offset);
bool cp_write_queue_wait(CpWriteQueue *queue, Error **errp);

#endif
