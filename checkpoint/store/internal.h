/*
 * What the files of the store share
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_STORE_INTERNAL_H
#define CHECKPOINT_STORE_INTERNAL_H

#include "qemu/thread.h"
#include "format.h"

#define CP_OPEN_SEGMENTS 64

/* file.c: every read and write of a store's files.  Errors name the file. */

typedef struct CpFile CpFile;
typedef struct CpWriteQueue CpWriteQueue;

/* On failure, errno is left as open() set it. */
CpFile *cp_file_open(CpStore *store, const char *name, int flags, Error **errp);
CpFile *cp_file_ref(CpFile *file);
void cp_file_unref(CpFile *file);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(CpFile, cp_file_unref)

int64_t cp_file_size(CpFile *file, Error **errp);
bool cp_file_read(CpFile *file, void *buf, size_t size, uint64_t offset,
                  Error **errp);
bool cp_file_write(CpFile *file, const void *buf, size_t size, uint64_t offset,
                   Error **errp);
bool cp_file_sync(CpFile *file, Error **errp);
bool cp_file_truncate(CpFile *file, uint64_t size, Error **errp);
/* Waits for a flock() of kind @operation, which lasts until @file closes. */
bool cp_file_lock(CpFile *file, int operation, Error **errp);

bool cp_dir_make(CpStore *store, const char *name, Error **errp);
bool cp_dir_sync(CpStore *store, const char *name, Error **errp);
GStrv cp_dir_list(CpStore *store, const char *name, Error **errp);
bool cp_dir_rename(CpStore *store, const char *from, const char *to,
                   Error **errp);
void cp_dir_remove(CpStore *store, const char *name);

/* Background writes.  @file and @buf must last until the next wait. */
CpWriteQueue *cp_write_queue_new(void);
void cp_write_queue_free(CpWriteQueue *queue);
bool cp_write_queue_uses_io_uring(CpWriteQueue *queue);
void cp_write_queue_add(CpWriteQueue *queue, CpFile *file, const void *buf,
                        size_t size, uint64_t offset);
bool cp_write_queue_wait(CpWriteQueue *queue, Error **errp);

/* store.c */

struct CpStore {
    /* Constant once open */
    char *path; /* as the user gave it, for messages */
    int dirfd;
    dev_t dev;
    ino_t ino;
    uint8_t secret[CP_SECRET_SIZE];

    /* Under @lock: segment N, if open, is at N % CP_OPEN_SEGMENTS */
    QemuMutex lock;
    struct {
        uint64_t number;
        CpFile *file;
    } segments[CP_OPEN_SEGMENTS];
};

/* In the byte order of the disk. */
CpHash cp_store_hash(CpStore *store, const void *data, size_t size);
/* Set, or test, the check in the last eight bytes of a record. */
void cp_record_seal(void *record, size_t size);
bool cp_record_intact(const void *record, size_t size);
void cp_store_damaged(CpStore *store, Error **errp, const char *fmt, ...)
    G_GNUC_PRINTF(3, 4);

/* chunk.c */

char *cp_segment_name(uint64_t number);
/* Encode into @out, which has room for @size bytes, and describe the result. */
void cp_chunk_encode(const void *data, size_t size, void *out,
                     CpChunkEntry *entry);
/* Returns the chunk's size, or -1. */
ssize_t cp_chunk_read(CpStore *store, CpRef ref, void *buf, size_t room,
                      Error **errp);

/* index.c: hash -> reference */

typedef struct CpIndex CpIndex;

CpIndex *cp_index_new(void);
void cp_index_free(CpIndex *index);
/* CP_REF_ZERO if absent. */
CpRef cp_index_lookup(CpIndex *index, CpHash hash);
void cp_index_insert(CpIndex *index, CpHash hash, CpRef ref);
void cp_index_forget_from(CpIndex *index, CpRef first);

/* appender.c: deduplicates chunks into segments of its own */

typedef struct CpAppender CpAppender;

CpAppender *cp_appender_new(CpStore *store);
void cp_appender_free(CpAppender *app);
bool cp_appender_uses_io_uring(CpAppender *app);
bool cp_appender_put(CpAppender *app, const void *data, size_t size,
                     CpRef *ref, Error **errp);
/* Make the chunks durable; returns the bytes they took, or -1. */
int64_t cp_appender_sync(CpAppender *app, Error **errp);
/* Drop the chunks put since the last sync.  Must follow any error. */
void cp_appender_rollback(CpAppender *app);

/* map.c */

CpMapRoot cp_map_root(CpMap *map);
bool cp_map_fill(CpMap *map, uint64_t block, uint64_t count, CpRef ref,
                 Error **errp);
/* Store the changed nodes, which brings the root up to date. */
bool cp_map_flush(CpMap *map, CpAppender *app, Error **errp);

/* manifest.c */

GByteArray *cp_manifest_encode(const CpManifest *manifest, Error **errp);
/* NULL if malformed. */
CpManifest *cp_manifest_decode(const uint8_t *data, size_t size);

/* catalog.c */

int64_t cp_catalog_reserve(CpStore *store, Error **errp);
bool cp_catalog_commit(CpStore *store, const CpManifest *manifest, CpRef ref,
                       Error **errp);

#endif
