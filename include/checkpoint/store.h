/*
 * The checkpoint store: numbered sets of named block maps
 *
 * The store knows nothing of VMs.  A checkpoint is a manifest that names some
 * maps; a map gives each 4 KiB block of a byte range a reference to a chunk;
 * equal chunks are stored once.  docs/store-format.md has the bytes.
 *
 * A CpStore may be shared by threads, and its folder by processes.  A CpMap
 * or a CpWriter belongs to one thread at a time.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_STORE_H
#define CHECKPOINT_STORE_H

#define CP_BLOCK_SIZE 4096
#define CP_LABEL_MAX 255
#define CP_NO_ID (-1)

typedef struct CpStore CpStore;
typedef struct CpMap CpMap;
typedef struct CpWriter CpWriter;

/* A chunk, or one of two contents that need none. */
typedef uint64_t CpRef;
#define CP_REF_ZERO 0
#define CP_REF_BACKING 1 /* as in an image that the map's user knows of */

typedef struct CpMapRoot {
    uint64_t size; /* bytes; the last block is padded with zeros */
    CpRef ref;
} CpMapRoot;

typedef struct CpManifest {
    int64_t id;
    int64_t parent; /* or CP_NO_ID */
    char *label; /* or NULL */
    int64_t time_us; /* since the Unix epoch */
    int64_t guest_ns;
    uint64_t pause_us;
    uint64_t dirty_pages;
    uint64_t dirty_blocks;
    uint64_t stored_bytes;
    uint64_t write_us;
    GHashTable *maps; /* name -> CpMapRoot */
} CpManifest;

/* Stores */

CpStore *cp_store_open(const char *path, Error **errp);
/* Open for writing; a missing or empty folder becomes a new store. */
CpStore *cp_store_create(const char *path, Error **errp);
CpStore *cp_store_ref(CpStore *store);
void cp_store_unref(CpStore *store);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(CpStore, cp_store_unref)

bool cp_store_exists(const char *path);
const char *cp_store_path(CpStore *store);
/* Do ids and references mean the same in both?  Either may be NULL. */
bool cp_store_same(CpStore *a, CpStore *b);

CpManifest *cp_store_get(CpStore *store, int64_t id, Error **errp);
/* The newest checkpoint with @label, or of all if that is NULL. */
CpManifest *cp_store_find(CpStore *store, const char *label, Error **errp);

/* Manifests */

CpManifest *cp_manifest_new(void);
void cp_manifest_free(CpManifest *manifest);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(CpManifest, cp_manifest_free)

/* @errp may be NULL where the map is optional. */
const CpMapRoot *cp_manifest_map(const CpManifest *manifest, const char *name,
                                 Error **errp);
bool cp_label_check(const char *label, Error **errp);

/* Reading.  Every chunk is checked against its hash. */

/* Reads nothing yet: nodes are fetched, and kept, as lookups reach them. */
CpMap *cp_map_open(CpStore *store, CpMapRoot root);
void cp_map_free(CpMap *map);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(CpMap, cp_map_free)

/* At least *@run blocks from @block on, maybe past the end, are *@ref. */
bool cp_map_lookup(CpMap *map, uint64_t block, CpRef *ref, uint64_t *run,
                   Error **errp);
/* For maps without CP_REF_BACKING. */
bool cp_map_read(CpMap *map, uint64_t block, size_t count, void *buf,
                 Error **errp);
bool cp_store_read_blocks(CpStore *store, const CpRef *refs, size_t count,
                          void *buf, Error **errp);
/* The whole of a map, which must be no larger than @limit bytes. */
GBytes *cp_store_read_blob(CpStore *store, const CpManifest *manifest,
                           const char *name, size_t limit, Error **errp);

/*
 * Writing.  A transaction is every call up to cp_writer_commit() or
 * cp_writer_abort().  It streams: puts go to the disk as they come, and the
 * last put to a block wins.  After an error the calls do nothing, and
 * cp_writer_check() and the commit report it.
 */

CpWriter *cp_writer_new(CpStore *store);
void cp_writer_free(CpWriter *writer);
bool cp_writer_uses_io_uring(CpWriter *writer);

/* Add a map that starts out as @from.  It lives as long as the transaction. */
CpMap *cp_writer_map(CpWriter *writer, const char *name, CpMapRoot from);
/* @data must not change during the call: it is hashed, then compressed. */
void cp_writer_put(CpWriter *writer, CpMap *map, uint64_t block,
                   const void *data);
void cp_writer_put_zeros(CpWriter *writer, CpMap *map, uint64_t block,
                         uint64_t count);
void cp_writer_put_blob(CpWriter *writer, const char *name, const void *data,
                        size_t size);

/* An id that nobody else gets, or CP_NO_ID after an error. */
int64_t cp_writer_new_id(CpWriter *writer);
/* Any thread may ask this. */
bool cp_writer_failed(CpWriter *writer);
bool cp_writer_check(CpWriter *writer, Error **errp);

/*
 * Make the checkpoint durable, filling in @manifest's maps, stored_bytes and
 * write_us, which counts from the g_get_monotonic_time() @since.  A commit
 * that fails aborts.
 */
bool cp_writer_commit(CpWriter *writer, CpManifest *manifest, int64_t since,
                      Error **errp);
/* Forget the transaction and give its space back. */
void cp_writer_abort(CpWriter *writer);

#endif
