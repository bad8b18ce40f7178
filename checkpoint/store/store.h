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

#ifndef CP_STORE_STORE_H
#define CP_STORE_STORE_H

#define CP_BLOCK_SIZE 4096
#define CP_NO_ID (-1)
#define CP_KEY_SIZE 32
/* In a store's folder; see cp_store_get_held(). */
#define CP_OVERLAY_DIR "overlays"

/* Limits */
#define CP_LABEL_MAX 255
#define CP_ID_LIMIT (1LL << 30)
#define CP_MAP_SIZE_MAX (1LL << 48)

typedef struct CpStore CpStore;
typedef struct CpCommit CpCommit;
typedef struct CpMap CpMap;
typedef struct CpPin CpPin;
typedef struct CpWriter CpWriter;

/* The address of a chunk, or one of two values for blocks that need none. */
typedef uint64_t CpRef;
#define CP_REF_ZERO 0
#define CP_REF_BACKING 1 /* the same bytes as in the drive's backing image */

static inline bool cp_ref_is_chunk(CpRef ref)
{
    return ref > CP_REF_BACKING;
}

typedef struct CpMapRoot {
    uint64_t size; /* bytes; the last block is padded with zeros */
    CpRef ref;
} CpMapRoot;

/* What became of the blocks that were put to a map in one transaction. */
typedef struct CpCounts {
    uint64_t zeros;
    uint64_t duplicates;
    uint64_t deltas;
    uint64_t whole; /* stored, and not as deltas */
} CpCounts;

typedef struct CpMapEntry {
    CpMapRoot root;
    CpCounts counts;
} CpMapEntry;

typedef struct CpManifest {
    int64_t id;
    uint32_t uid; /* random, and the same in a copy; 0 until committed */
    bool standalone; /* a copy that includes its backing images' data */
    int64_t parent; /* or CP_NO_ID */
    char *label; /* or NULL */
    int64_t time_us; /* since the Unix epoch */
    int64_t guest_ns;
    uint64_t pause_us;
    uint64_t dirty_pages;
    uint64_t dirty_blocks;
    uint64_t instructions; /* since the parent; 0 if not counted */
    uint64_t stored_bytes;
    uint64_t write_us;
    GHashTable *maps; /* name -> CpMapEntry */
    CpPin *pin; /* or NULL */
    char *member; /* the VM's name, if this shows only one of a group */
} CpManifest;

/* Stores */

/* @secret is the passphrase of an encrypted store; a plain one ignores it. */
CpStore *cp_store_open(const char *path, GBytes *secret, Error **errp);
/*
 * Open for writing; a missing or empty folder becomes a new store.  With a
 * @secret it is encrypted, and a plain one that exists is an error.  Without a
 * @path, it is a new one in memory, which ignores @secret.
 */
CpStore *cp_store_create(const char *path, GBytes *secret, Error **errp);
CpStore *cp_store_ref(CpStore *store);
void cp_store_unref(CpStore *store);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(CpStore, cp_store_unref)

bool cp_store_exists(const char *path);
const char *cp_store_path(CpStore *store);
bool cp_store_in_memory(CpStore *store);
/* Equal in all processes that open the store in the same place. */
const char *cp_store_identity(CpStore *store);
/* Do ids and references mean the same in both?  Either may be NULL. */
bool cp_store_same(CpStore *a, CpStore *b);

bool cp_store_is_encrypted(CpStore *store);
/* The passphrase, which lives as long as @store; NULL for a plain store. */
GBytes *cp_store_secret(CpStore *store);
/* Make a key unique to this store and @purpose; false for a plain store. */
bool cp_store_derive_key(CpStore *store, const char *purpose,
                         uint8_t key[CP_KEY_SIZE]);

/* These three pin the checkpoint, if the store has locks. */
CpManifest *cp_store_get(CpStore *store, int64_t id, Error **errp);
/*
 * This also finds a checkpoint that is pruned but held.  A file named
 * CP_OVERLAY_DIR/ID-ANYTHING that does not end in ".new" holds checkpoint ID,
 * so its chunks stay.  It must get that name while the checkpoint is pinned.
 */
CpManifest *cp_store_get_held(CpStore *store, int64_t id, Error **errp);
/* The newest checkpoint with @label, or of all if that is NULL. */
CpManifest *cp_store_find(CpStore *store, const char *label, Error **errp);

/*
 * A pin keeps a checkpoint's chunks in the store even if it is pruned.
 * Without one, reads may then fail.  Both take NULL.
 */
CpPin *cp_pin_ref(CpPin *pin);
void cp_pin_unref(CpPin *pin);
/* cp_store_has_writer() says 1 while this pin exists.  NULL without locks. */
CpPin *cp_store_announce_writer(CpStore *store);
/* 1 or 0, or -1 where the store cannot tell, as over HTTP. */
int cp_store_has_writer(CpStore *store);

/* Manifests */

CpManifest *cp_manifest_new(void);
/* Both take NULL. */
CpManifest *cp_manifest_ref(CpManifest *manifest);
void cp_manifest_unref(CpManifest *manifest);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(CpManifest, cp_manifest_unref)

/* @errp may be NULL where the map is optional. */
const CpMapRoot *cp_manifest_map(const CpManifest *manifest, const char *name,
                                 Error **errp);
/* The names of its maps, sorted.  Free only the list. */
GList *cp_manifest_names(const CpManifest *manifest);
bool cp_label_check(const char *label, Error **errp);

/* Reading.  Every chunk is checked against its hash. */

/* Reads nothing yet: nodes are fetched and cached as lookups reach them. */
CpMap *cp_map_open(CpStore *store, CpMapRoot root);
void cp_map_free(CpMap *map);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(CpMap, cp_map_free)

/* *@run blocks from @block on have *@ref.  The run may pass the map's end. */
bool cp_map_lookup(CpMap *map, uint64_t block, CpRef *ref, uint64_t *run,
                   Error **errp);
bool cp_map_refs(CpMap *map, uint64_t block, size_t count, CpRef *refs,
                 Error **errp);
/* For maps without CP_REF_BACKING. */
bool cp_map_read(CpMap *map, uint64_t block, size_t count, void *buf,
                 Error **errp);
bool cp_store_read_blocks(CpStore *store, const CpRef *refs, size_t count,
                          void *buf, Error **errp);
/* The same, but it leaves the places of CP_REF_ZERO in @buf untouched. */
bool cp_store_read_sparse(CpStore *store, const CpRef *refs, size_t count,
                          void *buf, Error **errp);
/* The whole of a map, which must be no larger than @limit bytes. */
GBytes *cp_store_read_blob(CpStore *store, const CpManifest *manifest,
                           const char *name, size_t limit, Error **errp);

/*
 * Comparing, at a cost that follows the differences.  Calls come in the order
 * of blocks, up to the end of the shorter map, and stop when one fails.
 */

/* @count is 1 if either reference is a chunk. */
typedef bool CpDiffFunc(void *opaque, uint64_t block, uint64_t count, CpRef a,
                        CpRef b, Error **errp);
bool cp_map_diff(CpStore *store, CpMapRoot a, CpMapRoot b, CpDiffFunc *fn,
                 void *opaque, Error **errp);
/* Two writers may store the same block, under different references. */
bool cp_store_blocks_equal(CpStore *store, CpRef a, CpRef b, bool *equal,
                           Error **errp);

/* Gets @to's blocks that differ.  @data is NULL unless @ref is a chunk. */
typedef bool CpChangeFunc(void *opaque, uint64_t block, uint64_t count,
                          CpRef ref, const void *data, Error **errp);
bool cp_map_read_changes(CpStore *store, CpMapRoot from, CpMapRoot to,
                         CpChangeFunc *fn, void *opaque, Error **errp);

/*
 * Writing.  A transaction is every call up to cp_writer_commit() or
 * cp_writer_abort().  It streams: puts go to the disk as they come, and the
 * last put to a block wins.  After an error the calls do nothing, and
 * cp_writer_check() and the commit report it.
 */

CpWriter *cp_writer_new(CpStore *store);
void cp_writer_free(CpWriter *writer);
bool cp_writer_uses_io_uring(CpWriter *writer);
/* From now on, reuse a chunk only after comparing its bytes, not its hash. */
void cp_writer_compare_bytes(CpWriter *writer);
/*
 * Do not wait until all chunks that the store has are indexed, but start with
 * the newest @at_first, and go on as blocks are put.  A block that only an
 * older chunk has may then be stored again.
 */
void cp_writer_index_gradually(CpWriter *writer, uint64_t at_first);
/*
 * Until the next commit, find a block that is at the same place in @maps even
 * if its chunk is not indexed yet.  They are those of a checkpoint in this
 * store, which need not be pinned.
 */
void cp_writer_set_parent(CpWriter *writer, GHashTable *maps);
/*
 * Hash and compress on so many threads, the caller's included, and start those
 * that are missing.  One other thread may call this at any time.
 */
#define CP_WRITER_THREADS_MAX 16
void cp_writer_set_threads(CpWriter *writer, int threads);

/*
 * Blocks are compressed with zstd and deltas while there is time, and with the
 * faster LZ4 once the expected ones would else miss the g_get_monotonic_time()
 * @deadline.  Any thread may set that; a new writer has CP_NO_DEADLINE.
 */
#define CP_NO_DEADLINE INT64_MAX
void cp_writer_set_deadline(CpWriter *writer, int64_t deadline);
/*
 * Say whether another checkpoint is to follow, and no load of this one.  What
 * it rewrites in a hurry then goes past the page cache.  For any thread.
 */
void cp_writer_set_periodic(CpWriter *writer, bool periodic);
/* Say that about @blocks puts are to come. */
void cp_writer_expect(CpWriter *writer, uint64_t blocks);

/*
 * Open the transaction now, and not in the first call that needs it.  This
 * waits while a prune decides what stays; a prune waits for open transactions.
 * Returns whether the transaction has gone well so far.
 */
bool cp_writer_begin(CpWriter *writer);

/*
 * Add a map that starts out as @from, whose root is either no chunk or in a
 * pinned checkpoint.  It lives as long as the transaction.  Never waits.
 */
CpMap *cp_writer_map(CpWriter *writer, const char *name, CpMapRoot from);

typedef struct CpPut {
    uint64_t block;
    const void *data;
    bool changed; /* the result: its reference has; not set after an error */
} CpPut;

/*
 * Put blocks that all have different numbers.  It takes CP_PUTS_AT_ONCE to keep
 * all threads busy.  If a block's data changes meanwhile, any mix is stored.
 */
#define CP_PUTS_AT_ONCE 2048
void cp_writer_put_many(CpWriter *writer, CpMap *map, CpPut *puts,
                        size_t count);
/* The same for one.  Returns whether it has changed. */
bool cp_writer_put(CpWriter *writer, CpMap *map, uint64_t block,
                   const void *data);
/* @ref is CP_REF_ZERO or CP_REF_BACKING. */
void cp_writer_fill(CpWriter *writer, CpMap *map, uint64_t block,
                    uint64_t count, CpRef ref);
void cp_writer_put_blob(CpWriter *writer, const char *name, const void *data,
                        size_t size);

/* An id that nobody else gets, or CP_NO_ID after an error. */
int64_t cp_writer_new_id(CpWriter *writer);
/* Any thread may ask this. */
bool cp_writer_failed(CpWriter *writer);
bool cp_writer_check(CpWriter *writer, Error **errp);

/*
 * Make the checkpoint durable, filling in @manifest's uid, maps, pin,
 * stored_bytes and write_us, which counts from the g_get_monotonic_time()
 * @since.  A commit that fails aborts.
 *
 * A @manifest that has a uid is a copy: it needs no cp_writer_new_id(), and
 * keeps its write_us and the counts of the maps that it has.
 */
bool cp_writer_commit(CpWriter *writer, CpManifest *manifest, int64_t since,
                      Error **errp);
/* Forget the transaction and give its space back. */
void cp_writer_abort(CpWriter *writer);

/*
 * A commit in two steps, so that the next transaction can be written, and can
 * start from this one's maps, while the disk syncs.
 *
 * Sealed transactions end in their order, at the latest in the next commit or
 * abort.  Once one has failed, so do all later ones up to the next abort, which
 * must come soon: prunes wait for it.  After that, none may start from the maps
 * of one that has failed.
 */

/*
 * As cp_writer_commit(), except that @manifest gets its pin and write_us only
 * when the result is no longer pending.
 */
CpCommit *cp_writer_seal(CpWriter *writer, CpManifest *manifest, int64_t since,
                         Error **errp);
/*
 * End the oldest sealed transaction, and those that can share its syncs.  Any
 * thread may call this and the next three.
 */
void cp_writer_sync(CpWriter *writer);
bool cp_commit_pending(CpCommit *commit);
/* Is it durable?  It must not be pending. */
bool cp_commit_check(CpCommit *commit, Error **errp);
void cp_commit_unref(CpCommit *commit);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(CpCommit, cp_commit_unref)

/*
 * A group's checkpoint has several writers.  Each prepares a manifest of its
 * own maps.  One commits them all, and each then joins the result, or aborts.
 */

/* Do not queue behind a waiting prune: members wait for each other. */
void cp_writer_be_member(CpWriter *writer);
/* Sync the chunks so far, and offer them to the other writers. */
void cp_writer_share(CpWriter *writer);
/* Reuse from now on the chunks that they have offered. */
void cp_writer_catch_up(CpWriter *writer);
/* Store @prepared, filling in its maps and stored_bytes.  0 is an error. */
CpRef cp_writer_prepare(CpWriter *writer, CpManifest *prepared, Error **errp);
CpManifest *cp_store_get_prepared(CpStore *store, CpRef ref, Error **errp);
/* @group has all the prepared maps.  This adds the blob @name, and an id. */
bool cp_writer_commit_prepared(CpWriter *writer, CpManifest *group,
                               const char *name, GBytes *blob, int64_t since,
                               Error **errp);
/* End the transaction, giving @prepared the id and pin of @committed. */
bool cp_writer_join(CpWriter *writer, CpManifest *prepared,
                    const CpManifest *committed, Error **errp);

#endif
