/*
 * What the files of the store share
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_STORE_INTERNAL_H
#define CP_STORE_INTERNAL_H

#include "qemu/thread.h"
#include "format.h"
#include "fs/fs.h"
#include "maintenance.h"

#define CP_OPEN_SEGMENTS 127
/* The id in a member's prepared manifest.  No checkpoint can have it. */
#define CP_PREPARED_ID CP_ID_LIMIT

typedef struct CpKeys CpKeys;
typedef struct CpSegment CpSegment;
typedef struct CpSettled CpSettled;

/* file.c.  Errors name the file, and leave errno set. */

typedef struct CpFile {
    const CpFsOps *ops;
    void *handle;
    char *name; /* within the store */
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
bool cp_file_write(CpFile *file, const void *buf, size_t size, uint64_t offset,
                   Error **errp);
bool cp_file_sync(CpFile *file, Error **errp);
/* @result, which is 0 or -errno, is that of a sync done in another way. */
bool cp_file_check_sync(CpFile *file, int result, Error **errp);
/* Other hosts see the writes after this, though a crash may lose them. */
bool cp_file_flush(CpFile *file, Error **errp);
/* Open the lock file and lock @byte of it, until it is closed. */
CpFile *cp_lock(CpStore *store, int type, uint64_t byte, bool wait,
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

/* store.c */

struct CpStore {
    /* Constant once open */
    char *path; /* as the user gave it, for messages */
    CpFs *fs;
    uint8_t secret[CP_SECRET_SIZE];
    CpKeys *keys; /* NULL in a plain store */
    CpStoreHeader header;
    bool header_damaged; /* its two copies differ */
    bool uncached; /* see cp_store_stop_caching() */

    bool gone; /* atomic: it was found deleted or replaced */

    /* Under @lock: the open segments, the last used first; then NULLs */
    QemuMutex lock;
    CpSegment *segments[CP_OPEN_SEGMENTS];
    CpSettled *settled; /* or NULL */
};

/* These take @fs, even if they fail.  @path is for messages. */
CpStore *cp_store_open_fs(CpFs *fs, const char *path, GBytes *secret,
                          Error **errp);
CpStore *cp_store_create_fs(CpFs *fs, const char *path, GBytes *secret,
                            Error **errp);
/* Set, or test, the check in the last eight bytes of a record. */
void cp_record_set_check(void *record, size_t size);
bool cp_record_intact(const void *record, size_t size);
/* Not from GLib's generator, which -seed makes repeat. */
uint64_t cp_random(void);
void cp_store_damaged(CpStore *store, Error **errp, const char *fmt, ...)
    G_GNUC_PRINTF(3, 4);
bool cp_store_check_writable(CpStore *store, Error **errp);
/*
 * Is it still the store that was opened, under the name that it was opened by?
 * And, unless @file is NULL, does its name still lead to it?
 */
bool cp_store_check_present(CpStore *store, CpFile *file, Error **errp);
/* Fill or empty the reserve file, whose room lets a full disk be pruned. */
void cp_store_set_reserve(CpStore *store, bool filled);

/* lock.c */

/* F_RDLCK to open a transaction, F_WRLCK to exclude all transactions. */
CpFile *cp_lock_transactions(CpStore *store, int type, Error **errp);
/* The same with F_RDLCK, but NULL if that would mean waiting. */
CpFile *cp_try_lock_transaction(CpStore *store);
/* Lock @byte, without waiting, for as long as the result lasts. */
CpPin *cp_pin_byte(CpStore *store, int type, uint64_t byte, Error **errp);
CpPin *cp_pin_new(CpStore *store, int64_t id, Error **errp);
/* A set of the pinned ids, as pointers. */
GHashTable *cp_pins_find(CpStore *store, Error **errp);
/* As cp_store_has_writer(), for any @byte. */
int cp_lock_is_held(CpStore *store, uint64_t byte);

/* hold.c */

/* A set of the ids that overlay files hold, as pointers.  Not for a URL. */
GHashTable *cp_holds_find(CpStore *store, Error **errp);
/* Is @slot dropped, but its chunks still there because of an overlay? */
bool cp_is_held(CpStore *store, const CpSlot *slot);

/* codec.c */

typedef struct CpEncoder CpEncoder;

/* A chunk on its way to a segment, with all of its entry but the offset. */
typedef struct CpEncoded {
    CpChunkEntry entry;
    const void *data; /* valid until the second cp_encode() from now */
    bool uncached; /* it is not worth a place in the page cache */
} CpEncoded;

CpEncoder *cp_encoder_new(void);
void cp_encoder_free(CpEncoder *encoder);
/* Falls back to CP_ENCODING_RAW.  Only a delta has a @source, of equal size. */
CpEncoded cp_encode(CpEncoder *encoder, int encoding, const void *data,
                    size_t size, const void *source);
/* Returns the decoded size, or -1. */
ssize_t cp_decode(const CpChunkEntry *entry, const void *data,
                  const void *source, void *out, size_t room);

/* compressor.c: chooses the encodings of blocks, for one thread */

typedef struct CpCompressor CpCompressor;

CpCompressor *cp_compressor_new(CpStore *store);
void cp_compressor_free(CpCompressor *c);
/* The next block has nothing to do with the last. */
void cp_compressor_reset(CpCompressor *c);
/* @earlier is what the block held before.  The result lasts for one call. */
CpEncoded cp_compress(CpCompressor *c, const void *data, CpRef earlier,
                      bool hurry);

/* crew.c: threads that share a loop with their caller, which is thread 0 */

typedef struct CpCrew CpCrew;
typedef void CpTurnFunc(void *opaque, size_t turn, int thread);

CpCrew *cp_crew_new(void);
void cp_crew_free(CpCrew *crew);
/* Have at least @threads.  This may be called during a run. */
void cp_crew_grow(CpCrew *crew, int threads);
/* Do turns 0 to @count - 1, on at most @threads. */
void cp_crew_run(CpCrew *crew, int threads, CpTurnFunc *fn, void *opaque,
                 size_t count);

/* crypto.c */

/* Fill @slot with a new master key. */
bool cp_key_slot_make(CpStore *store, CpKeySlot *slot, GBytes *passphrase,
                      Error **errp);
/* Sets @store's keys and secret. */
bool cp_key_slot_open(CpStore *store, const CpKeySlot *slot, GBytes *passphrase,
                      Error **errp);
void cp_keys_free(CpKeys *keys);
/* The hash for a chunk's entry, in the byte order of the disk. */
CpHash cp_store_hash(CpStore *store, const void *data, size_t size);
/* Both @slot and the result are in the byte order of the disk. */
uint64_t cp_slot_check(CpStore *store, const CpSlot *slot);
uint64_t cp_label_hash(CpStore *store, const char *label);
/* Writes CP_SEAL_SIZE more bytes than @chunk has.  @serial must not repeat. */
void cp_keys_seal(const CpKeys *keys, CpRef ref, const CpEncoded *chunk,
                  uint64_t serial, uint8_t *out);
/*
 * Decrypts within @data, returns the encoded bytes, and makes @entry's size
 * theirs.  NULL unless they were sealed with this @ref and @entry.
 */
const void *cp_keys_unseal(const CpKeys *keys, CpRef ref, CpChunkEntry *entry,
                           uint8_t *data);

/* segment.c */

#define CP_PAGE_ENTRIES 128

struct CpSegment {
    /* Constant */
    CpStore *store; /* which outlives it */
    uint64_t number;
    CpFile *file;
    CpSegmentHeader header;
    bool header_intact;
    uint32_t entries;

    /* Under @lock: the pages of the table that have been read */
    QemuMutex lock;
    CpChunkEntry *pages[CP_SEGMENT_CHUNKS / CP_PAGE_ENTRIES];
};

char *cp_segment_name(uint64_t number);
/* The numbers of a folder's segments, as ascending uint32_t. */
GArray *cp_segments_list(CpStore *store, Error **errp);
/* Fills in the magic, and the nonce if there is none. */
bool cp_segment_write_header(CpFile *file, CpSegmentHeader *header,
                             Error **errp);

/* For reading.  It is shared, and stays open for the next caller. */
CpSegment *cp_segment_get(CpStore *store, uint64_t number, Error **errp);
void cp_segment_put(CpSegment *segment);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(CpSegment, cp_segment_put)
/* Close the cached segments, whose files a prune may have replaced. */
void cp_segments_close(CpStore *store);
/* Fetch just the bytes that are read.  Call it before @store is shared. */
void cp_store_stop_caching(CpStore *store);

/* As it was on opening; NULL if it is damaged, or if @segment is NULL. */
const CpSegmentHeader *cp_segment_header(CpSegment *segment);
/* Entries that the file lacks read as zeros. */
bool cp_segment_entries(CpSegment *segment, uint32_t first, uint32_t count,
                        CpChunkEntry *entries, Error **errp);
/* A chunk did not read right: have the next attempt bypass all caches. */
void cp_segment_distrust(CpSegment *segment, uint32_t ordinal,
                         const CpChunkEntry *entry);

/* chunk.c */

bool cp_chunk_entry(CpStore *store, CpRef ref, CpChunkEntry *entry,
                    Error **errp);
/* Returns the chunk's size, or -1. */
ssize_t cp_chunk_read(CpStore *store, CpRef ref, void *buf, size_t room,
                      Error **errp);

/* chunkset.c: a bit for each chunk of some segments */

typedef struct CpChunkSet CpChunkSet;

CpChunkSet *cp_chunk_set_new(void);
void cp_chunk_set_free(CpChunkSet *set);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(CpChunkSet, cp_chunk_set_free)
bool cp_chunk_set_has(CpChunkSet *set, CpRef ref);
/* False if it was there already. */
bool cp_chunk_set_add(CpChunkSet *set, CpRef ref);
uint32_t cp_chunk_set_count(CpChunkSet *set, uint64_t segment);
/* One more than the highest ordinal that it has of @segment, or 0. */
uint32_t cp_chunk_set_end(CpChunkSet *set, uint64_t segment);
/* The segment's bits, laid out as in CpLiveSegment; NULL until created. */
uint8_t *cp_chunk_set_bits(CpChunkSet *set, uint64_t segment, bool create);

/* live.c: which chunks the last collection kept */

typedef struct CpLive {
    uint64_t generation;
    bool damaged; /* the file is missing or invalid */
    bool voided; /* invalid on purpose, by cp_live_void() */
    uint64_t limit; /* every chunk of this segment and above is live */
    CpChunkSet *chunks; /* NULL until read */
} CpLive;

/* Returns 1 if the file has changed since @live was read, 0 if not, or -1. */
int cp_live_update(CpStore *store, CpLive *live, Error **errp);
bool cp_live_has(const CpLive *live, CpRef ref);
/* @segments lists all that exist.  In a new store it and @chunks are NULL. */
bool cp_live_write(CpStore *store, GArray *segments, CpChunkSet *chunks,
                   Error **errp);
/* On a full disk: invalidate the list, so that writers reuse no old chunk. */
bool cp_live_void(CpStore *store, Error **errp);

/* index.c: hash -> reference */

typedef struct CpIndex CpIndex;

typedef struct CpIndexEntry {
    CpHash hash;
    uint64_t ref:63; /* CP_REF_ZERO: unused */
    uint64_t trusted:1; /* this writer wrote it, or has read it back */
} CpIndexEntry;

/* Entries that are not in @live count as absent, and go as the index grows. */
CpIndex *cp_index_new(const CpLive *live);
void cp_index_free(CpIndex *index);
/* NULL if absent; good until the next insertion. */
CpIndexEntry *cp_index_lookup(CpIndex *index, CpHash hash);
void cp_index_insert(CpIndex *index, CpIndexEntry entry);
/* A hint that @hash is about to be looked up or inserted. */
void cp_index_prefetch(CpIndex *index, CpHash hash);
void cp_index_forget_from(CpIndex *index, CpRef first);

/* foreign.c: hash -> reference, for the chunks of earlier and other writers */

typedef struct CpForeign CpForeign;

/*
 * Read the headers of @segments.  This and cp_foreign_catch_up() raise
 * *@least_id to the lowest id that their headers show to be free.
 */
CpForeign *cp_foreign_new(CpStore *store, const CpLive *live, GArray *segments,
                          int64_t *least_id);
/* Takes NULL. */
void cp_foreign_free(CpForeign *foreign);
/* Index at least the newest @chunks.  Returns whether that is all of them. */
bool cp_foreign_extend(CpForeign *foreign, uint64_t chunks);
/*
 * If an indexed chunk or @likely, which may be any reference, has @hash, add it
 * to @index, and return its entry there.
 */
CpIndexEntry *cp_foreign_adopt(CpForeign *foreign, CpIndex *index, CpHash hash,
                               CpRef likely);
/* Add to @index the chunks that have been published since the last time. */
void cp_foreign_catch_up(CpForeign *foreign, CpIndex *index, int64_t *least_id);

/* ring.c: writes and a sync that go on while their caller works */

typedef struct CpRing CpRing;

/* At most so many may be under way. */
#define CP_RING_WRITES 16

typedef struct CpRingRequest {
    bool running;
    int result;
} CpRingRequest;

typedef struct CpWrite {
    CpFile *file;
    CpFile *direct; /* optional: the same with O_DIRECT, to be tried first */
    const uint8_t *buf;
    size_t size;
    uint64_t offset;
    CpRingRequest request; /* private; starts as zeros */
} CpWrite;

CpRing *cp_ring_new(CpStore *store);
void cp_ring_free(CpRing *ring);
/* Any thread may ask this. */
bool cp_ring_works(CpRing *ring);
/* @w, its files and its buffer must last until it is finished. */
void cp_ring_start_write(CpRing *ring, CpWrite *w);
/* Is there nothing to wait for? */
bool cp_ring_has_written(CpRing *ring, CpWrite *w);
/* It need not have been started. */
bool cp_ring_finish_write(CpRing *ring, CpWrite *w, Error **errp);
/* One at a time.  False if it has not been started. */
bool cp_ring_start_sync(CpRing *ring, CpFile *file);
/* 0 or -errno; 1 if it is still running. */
int cp_ring_sync_result(CpRing *ring, bool wait);

/* output.c: a segment that is open for writing */

typedef struct CpOutput {
    CpFile *file;
    CpFile *direct; /* the same with O_DIRECT, or NULL */
    uint32_t written; /* atomic: the appender's writes up to here have ended */

    /* Private */
    unsigned users; /* atomic */
    QemuMutex lock;
    uint32_t synced;
    uint32_t syncing; /* what the ring's sync covers */
    int error;
} CpOutput;

/* Takes both files.  The next two take NULL. */
CpOutput *cp_output_new(CpFile *file, CpFile *direct);
CpOutput *cp_output_ref(CpOutput *out);
void cp_output_unref(CpOutput *out);
/* For any thread: make it durable up to the offset @end. */
bool cp_output_sync(CpOutput *out, uint32_t end, Error **errp);
/*
 * For the appender: start a sync if at @least so many bytes need one and nobody
 * else has a reference.  Until the second function returns true, nobody may get
 * one, or call cp_output_sync(), which is what reports any error.
 */
bool cp_output_start_sync(CpOutput *out, CpRing *ring, uint32_t least);
bool cp_output_finish_sync(CpOutput *out, CpRing *ring, bool wait);

/* batches.c: gathers a segment's chunks into large writes */

typedef struct CpBatches CpBatches;

CpBatches *cp_batches_new(CpRing *ring);
void cp_batches_free(CpBatches *b);
/* Go on in a new segment, which must last until all is written or dropped. */
void cp_batches_begin(CpBatches *b, CpOutput *out);
/* Returns where to put the bytes of the segment's next chunk, or NULL. */
void *cp_batches_add(CpBatches *b, const CpChunkEntry *entry, bool uncached,
                     Error **errp);
/* How many of the segment's chunks can be read. */
uint32_t cp_batches_written(CpBatches *b);
bool cp_batches_write_out(CpBatches *b, Error **errp);
/* Leave no write under way.  If any chunk was added, begin anew after this. */
void cp_batches_drop(CpBatches *b);

/* appender.c: appends chunks to segments of its own */

typedef struct CpAppender CpAppender;
/* Chunks that are written, but perhaps not durable.  For any one thread. */
typedef struct CpAppended CpAppended;

CpAppender *cp_appender_new(CpStore *store);
void cp_appender_free(CpAppender *app);
bool cp_appender_uses_io_uring(CpAppender *app);
/* Between transactions: go on in a new segment, above @highest. */
void cp_appender_restart(CpAppender *app, uint32_t highest);
/* Likewise, but only if there is a segment above ours. */
void cp_appender_overtake(CpAppender *app, uint32_t highest);
bool cp_appender_add(CpAppender *app, const CpEncoded *chunk, CpRef *ref,
                     Error **errp);
/* If @ref is still in a batch, write that out so that @ref can be read. */
bool cp_appender_flush_ref(CpAppender *app, CpRef ref, Error **errp);
/* Write the chunks since the last call, and add their room to *@bytes. */
CpAppended *cp_appender_hand_over(CpAppender *app, uint64_t *bytes,
                                  Error **errp);
/* In the order in which they were handed over. */
bool cp_appended_sync(CpAppended *chunks, Error **errp);
/* Offer them, once synced, to later writers.  The catalog has @slots. */
void cp_appended_publish(CpAppended *chunks, int64_t slots);
void cp_appended_free(CpAppended *chunks);
/* Unless they are synced, have the rollback drop them too.  Newest first. */
void cp_appender_take_back(CpAppender *app, CpAppended *chunks);
/*
 * Drop the chunks that are not handed over, and return the first of them, or
 * 0.  Must follow any error.
 */
CpRef cp_appender_rollback(CpAppender *app);

/* committer.c: makes written transactions durable, in their order */

typedef struct CpCommitter CpCommitter;

struct CpCommit {
    CpAppended *chunks;
    CpFile *lock; /* the transaction's, or NULL if the writer keeps it */
    CpManifest *manifest; /* NULL to sync only the chunks */
    CpRef ref; /* of @manifest */
    bool copy; /* else cp_catalog_take_id() gave its id */
    bool followed; /* see cp_writer_be_follower() */
    int64_t since; /* see cp_writer_commit() */

    /* Private */
    bool done; /* atomic */
    Error *err;
};

CpCommitter *cp_committer_new(CpStore *store);
void cp_committer_free(CpCommitter *c);
/* Takes the chunks and the lock of @fields.  Returns a new reference. */
CpCommit *cp_committer_add(CpCommitter *c, const CpCommit *fields);
/* For any thread: end the oldest, and perhaps more.  False if none waits. */
bool cp_committer_step(CpCommitter *c);
/* End all.  False if any has failed since the last reset. */
bool cp_committer_finish(CpCommitter *c, Error **errp);
/* Is none waiting, and none failed? */
bool cp_committer_idle(CpCommitter *c);
/* After a failed finish: the steps before and after @app's rollback. */
void cp_committer_take_back(CpCommitter *c, CpAppender *app);
void cp_committer_reset(CpCommitter *c);

/* packer.c: stores bytes once, in as little room as there is time for */

/* A block on its way through the packer */
typedef struct CpPacked {
    const void *data;
    CpRef earlier; /* what the block held before */
    CpRef likely; /* may hold its bytes, and not be indexed yet */
    CpRef ref; /* the result */

    /* Private */
    bool zero;
    CpHash hash;
    CpRef unchecked; /* has that hash, but is yet to be read back */
    CpEncoded chunk;
    uint8_t copy[CP_BLOCK_SIZE] QEMU_ALIGNED(16);
    uint8_t encoded[CP_BLOCK_SIZE];
} CpPacked;

/* A node or a manifest on its way through the packer */
typedef struct CpPiece {
    const void *data;
    size_t size;
    CpRef *ref; /* gets the result */
    CpHash hash; /* private */
} CpPiece;

typedef struct CpPacker {
    CpStore *store;
    CpAppender *app;
    CpEncoder *encoder; /* for nodes and manifests */
    CpCrew *crew;
    int threads; /* atomic */
    CpCompressor *compressors[CP_WRITER_THREADS_MAX]; /* NULL until needed */
    CpPacked *batch;
    size_t batch_room;
    bool hurry;
    bool periodic; /* atomic: see cp_writer_set_periodic() */
    CpLive live;
    /* Both are made by the first transaction. */
    CpIndex *index;
    CpForeign *foreign;
    bool outdated; /* @live has changed; cp_packer_begin() has yet to act */
    uint64_t blocks; /* how many it has been given, apart from zeros */
    bool compare_bytes; /* see cp_writer_compare_bytes() */
    /* The lowest free id by the segments' headers, should slots be lost */
    int64_t least_id;
    uint8_t scratch[CP_CHUNK_MAX];
} CpPacker;

CpPacker *cp_packer_new(CpStore *store, CpAppender *app);
void cp_packer_free(CpPacker *packer);
/* Call with the transaction's lock: learn what collections have removed. */
bool cp_packer_begin(CpPacker *packer, Error **errp);
/* Reuse also what other writers have published since. */
void cp_packer_catch_up(CpPacker *packer);
/*
 * Fill in the first *@count elements of what cp_packer_batch() returns, which
 * may lower that number, and then have them put.
 */
CpPacked *cp_packer_batch(CpPacker *packer, size_t *count);
bool cp_packer_put_batch(CpPacker *packer, size_t count, bool hurry,
                         CpCounts *counts, Error **errp);
/* Several at once are faster than each alone. */
bool cp_packer_put(CpPacker *packer, CpPiece *pieces, size_t count,
                   int encoding, Error **errp);
/* The same for one, which is @encoded already. */
bool cp_packer_put_encoded(CpPacker *packer, CpPiece *piece,
                           const CpEncoded *encoded, Error **errp);
void cp_packer_rollback(CpPacker *packer);

/* writer.c */

/* Forget the transaction's maps, but keep its chunks. */
void cp_writer_start_over(CpWriter *writer);
/* Put a chunk that @writer stored before; false if a prune may remove it. */
bool cp_writer_put_again(CpWriter *writer, CpMap *map, uint64_t block,
                         CpRef ref);
/* Its commits get CP_SLOT_FOLLOWED. */
void cp_writer_be_follower(CpWriter *writer);
/*
 * Begin, for a caller that puts chunks and not blocks; NULL on an error.  It
 * may then start a map from any of them, and must abort if the packer fails.
 */
CpPacker *cp_writer_packer(CpWriter *writer, Error **errp);
/* End the transaction without a checkpoint, but sync and keep its chunks. */
bool cp_writer_suspend(CpWriter *writer, Error **errp);

/* diff.c */

/* Returns whether it has dealt with @block, which is the chunk @ref. */
typedef bool CpSkipFunc(void *opaque, uint64_t block, CpRef ref);
/* As cp_map_read_changes(), but reads only the blocks that @skip leaves. */
bool cp_map_read_some_changes(CpStore *store, CpMapRoot from, CpMapRoot to,
                              CpSkipFunc *skip, CpChangeFunc *fn, void *opaque,
                              Error **errp);

/* map.c */

struct CpMap {
    CpStore *store;
    CpMapEntry entry; /* its root is out of date until cp_map_flush() */
    int height;
    struct CpNode *top; /* NULL until loaded */
    CpMap *parent; /* see cp_writer_set_parent(); the writer's, or NULL */
};

/* The height of the top node; leaves are at 1, blocks at 0. */
int cp_map_height(uint64_t size);
/* The number of blocks under something at @height. */
static inline uint64_t cp_map_span(int height)
{
    return 1ULL << (height * CP_MAP_FANOUT_BITS);
}
/* Each of a node's references takes at most ten bytes. */
#define CP_NODE_MAX (CP_MAP_FANOUT * 10)
size_t cp_node_encode(const CpRef *refs, uint8_t *buf);
/* False if it is malformed. */
bool cp_node_decode(CpRef *refs, const uint8_t *p, const uint8_t *end);
/* Gives CP_MAP_FANOUT references, also for a @ref that is no chunk. */
bool cp_node_read(CpStore *store, CpRef ref, CpRef *refs, Error **errp);

bool cp_map_fill(CpMap *map, uint64_t block, uint64_t count, CpRef ref,
                 Error **errp);
/* Store the changed nodes, which brings the root up to date. */
bool cp_map_flush(CpMap *map, CpPacker *packer, Error **errp);

/* manifest.c */

GByteArray *cp_manifest_encode(const CpManifest *manifest, Error **errp);
CpManifest *cp_manifest_read(CpStore *store, CpRef ref, int64_t id,
                             Error **errp);

/* catalog.c.  Slots are in the host's byte order here. */

/* Slots past the end are unused. */
bool cp_catalog_get(CpStore *store, int64_t id, CpSlot *slot, Error **errp);
/* The same for several, with one read.  Returns how many the file has. */
ssize_t cp_catalog_read(CpStore *store, int64_t first, size_t count,
                        CpSlot *slots, Error **errp);
/* Returns false to end the scan, which is no error. */
typedef bool CpSlotFunc(void *opaque, const CpSlot *slot);
/* Visit the slots that are in use; returns the number of all, or -1. */
int64_t cp_catalog_scan(CpStore *store, bool newest_first, CpSlotFunc *fn,
                        void *opaque, Error **errp);
/* The same, oldest first, for the @ids, if any, and all from @first on. */
int64_t cp_catalog_scan_some(CpStore *store, GArray *ids, int64_t first,
                             CpSlotFunc *fn, void *opaque, Error **errp);
/*
 * Fails if the catalog is shorter than the segments say.  Then it has lost the
 * ids from *@first up to *@end.  Only a folder can tell.
 */
bool cp_catalog_check_length(CpStore *store, int64_t *first, int64_t *end,
                             Error **errp);
int64_t cp_catalog_take_id(CpStore *store, int64_t least, Error **errp);
#define CP_SECTOR_SLOTS (512 / sizeof(CpSlot))
/* Commits all or none, with one sync, and pins their manifests. */
bool cp_catalog_commit(CpStore *store, CpCommit *const *commits, size_t count,
                       Error **errp);
bool cp_catalog_sync(CpStore *store, Error **errp);
/* Let the slot name an earlier @ancestor, so that those between can go. */
bool cp_catalog_set_parent(CpStore *store, int64_t id, int64_t ancestor);
/* Make the slot unused, and give its room back. */
void cp_catalog_erase(CpStore *store, int64_t id);
/*
 * For a follower.  Both fail if a VM writes the store.  The first gives those
 * of another store's @slots that are unused here the state CP_NOT_COPIED.  The
 * second makes the slots from @first up to @end unused, unless one is in use.
 */
bool cp_catalog_note_uncopied(CpStore *store, const CpSlot *slots, size_t count,
                              Error **errp);
bool cp_catalog_clear(CpStore *store, int64_t first, int64_t end, Error **errp);

/* mark.c: finding the chunks that are needed */

typedef struct CpMarks {
    CpStore *store;
    CpLive earlier; /* what the last collection kept */
    GArray *segments; /* all that existed at the last cp_mark() */
    GArray *spared; /* as in CpCollection */
    CpChunkSet *live;
    CpChunkSet *followed; /* those of @live whose sources are marked too */
    CpChunkSet *walked; /* manifests and nodes that have been read */
    GArray *dropped; /* of int64_t: dropped ids that are not yet collected */
    uint64_t pinned; /* how many of them are in use */
    uint64_t held; /* and how many others have an overlay */
    bool unknown_pins; /* some pin is on no checkpoint of the catalog */
    GArray *open; /* of int64_t: @dropped, and the ids of all checkpoints */
    int64_t slots; /* how many the catalog has */
    uint64_t slots_read;
} CpMarks;

/* A second call reads only what is new. */
bool cp_mark(CpMarks *marks, CpProgressFunc *progress, Error **errp);

/* settled.c: slots that are collected, and need not be read again */

/* As cp_catalog_scan(), oldest first, but it may leave out such slots. */
int64_t cp_scan_unsettled(CpStore *store, const CpLive *live, CpSlotFunc *fn,
                          void *opaque, Error **errp);
/* The live chunks of @marks are listed, and transactions still locked out. */
void cp_settled_note_collection(const CpMarks *marks);
/* Within a transaction: it has created a segment; it is about to commit. */
void cp_settled_note_segment(CpStore *store, uint32_t number);
void cp_settled_note_commit(CpStore *store, int64_t id);
void cp_settled_forget(CpStore *store);

/* sweep.c: removing all other chunks from the segments */

bool cp_sweep(CpMarks *marks, CpCollection *collection, Error **errp);

#endif
