/*
 * The store's bytes on disk, as docs/store-format.md describes them
 *
 * Integers are little-endian.  A "check" is XXH3-64 of the bytes before it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_STORE_FORMAT_H
#define CP_STORE_FORMAT_H

#include "store.h"

#define CP_STORE_MAGIC "QEMU-CP\n"
#define CP_SEGMENT_MAGIC "QCP-SEG\n"
#define CP_VERSION_PLAIN 1
#define CP_VERSION_ENCRYPTED 2

#define CP_HEADER_FILE "header"
#define CP_CATALOG_FILE "catalog"
#define CP_LEDGER_FILE "ledger"
#define CP_LIVE_FILE "live"
#define CP_LOCK_FILE "locks"
#define CP_RESERVE_FILE "reserve"
#define CP_SEGMENT_DIR "segments"
#define CP_NEW_SUFFIX ".new"

#define CP_SECRET_SIZE 192
#ifndef CP_SEGMENT_CHUNKS /* the fault tests make it small */
#define CP_SEGMENT_CHUNKS 32768
#endif
#define CP_CHUNK_MAX UINT16_MAX
#define CP_SEAL_SIZE 24 /* what encryption adds to a chunk */
#define CP_MAP_FANOUT_BITS 6
#define CP_MAP_FANOUT (1 << CP_MAP_FANOUT_BITS)

/* Bytes of the lock file */
enum {
    CP_LOCK_CREATE,
    CP_LOCK_CATALOG,
    CP_LOCK_GATE, /* taken while waiting for CP_LOCK_TRANSACTION */
    CP_LOCK_TRANSACTION,
    CP_LOCK_COLLECT,
    CP_LOCK_WRITERS,
    CP_LOCK_FOLLOWER,
    CP_LOCK_PINS = 64, /* plus the id */
};

typedef struct CpHash {
    uint64_t low;
    uint64_t high;
} CpHash;

/* How a passphrase leads to the master key of an encrypted store. */
typedef struct CpKeySlot {
    uint8_t salt[16];
    uint32_t passes; /* of Argon2id */
    uint32_t memory_kib;
    uint8_t master[48]; /* encrypted, with its tag */
} CpKeySlot;

/* The header file has two copies of this. */
typedef struct CpStoreHeader {
    char magic[8];
    uint32_t version;
    uint32_t reserved;
    union {
        uint8_t secret[CP_SECRET_SIZE]; /* CP_VERSION_PLAIN */
        CpKeySlot key; /* CP_VERSION_ENCRYPTED */
    };
    uint64_t check;
} CpStoreHeader;

/* The catalog has one slot for each id. */
typedef enum CpSlotType {
    CP_SLOT_UNUSED, /* all zeros */
    CP_SLOT_TAKEN,
    CP_SLOT_COMMITTED,
    CP_SLOT_DROPPED,
    CP_SLOT_DAMAGED, /* never on disk */
} CpSlotType;

#define CP_SLOT_STANDALONE 1
#define CP_SLOT_FOLLOWED 2 /* a follower has copied it, and may drop it */
/* The manifest in a dropped slot whose checkpoint a follower has not copied */
#define CP_NOT_COPIED CP_REF_BACKING

typedef struct CpSlot {
    uint16_t type;
    uint16_t flags;
    uint32_t uid;
    uint64_t id;
    uint64_t parent;
    uint64_t label_hash;
    uint64_t manifest;
    uint64_t stored_bytes;
    uint64_t write_us;
    uint64_t check;
} CpSlot;

/* A segment is this header, a table of entries, then data. */
typedef struct CpSegmentHeader {
    char magic[8];
    uint32_t number;
    uint32_t entries; /* the length of the table */
    uint32_t durable; /* at least this many chunks are synced */
    uint32_t reserved[3];
    uint64_t nonce; /* random; a rewrite changes it */
    uint64_t slots; /* the catalog has at least this many */
    uint64_t reserved2;
    uint64_t check;
} CpSegmentHeader;

enum {
    CP_ENCODING_NONE, /* no such chunk */
    CP_ENCODING_RAW,
    CP_ENCODING_LZ4,
    CP_ENCODING_ZSTD,
    CP_ENCODING_DELTA, /* zstd, with the source as its prefix */
};

#define CP_DEPTH_MAX 2

typedef struct CpChunkEntry {
    CpHash hash; /* of the decoded bytes */
    uint32_t offset;
    uint16_t size;
    uint8_t encoding;
    uint8_t depth; /* of a delta: one more than its source's */
    uint64_t source;
} CpChunkEntry;

#define CP_ENTRY_OFFSET(ordinal) \
    (sizeof(CpSegmentHeader) + (uint64_t)(ordinal) * sizeof(CpChunkEntry))

/* A manifest is this, the label, and for each map a CpManifestMap and name. */
#define CP_MANIFEST_VERSION 1

typedef struct CpManifestHead {
    uint32_t version;
    uint16_t label_size;
    uint16_t maps;
    uint64_t id;
    uint64_t parent;
    uint64_t time_us;
    uint64_t guest_ns;
    uint64_t pause_us;
    uint64_t dirty_pages;
    uint64_t dirty_blocks;
    uint64_t instructions;
} CpManifestHead;

typedef struct QEMU_PACKED CpManifestMap {
    uint64_t size;
    uint64_t root;
    uint64_t zeros;
    uint64_t duplicates;
    uint64_t deltas;
    uint64_t whole;
    uint16_t name_size;
} CpManifestMap;

/* The live file is this, a CpLiveSegment for each segment, and a check. */
typedef struct CpLiveHead {
    uint64_t generation; /* random */
    uint32_t limit; /* every chunk of this segment and above is live */
    uint32_t segments;
} CpLiveHead;

/* In @segments, with a @limit of 0: the disk had no room for the list. */
#define CP_LIVE_VOID UINT32_MAX

typedef struct CpLiveSegment {
    uint64_t number;
    uint8_t bits[CP_SEGMENT_CHUNKS / 8];
} CpLiveSegment;

/* The ledger is this, pairs of 8-byte integers, and a CpHash of all that. */
typedef struct CpLedgerHead {
    CpHash source; /* its hash of the file's name */
    uint64_t id; /* the source's newest checkpoint at the time */
    uint64_t uid;
} CpLedgerHead;

QEMU_BUILD_BUG_ON(sizeof(CpStoreHeader) != 216);
QEMU_BUILD_BUG_ON(sizeof(CpSlot) != 64);
QEMU_BUILD_BUG_ON(sizeof(CpSegmentHeader) != 64);
QEMU_BUILD_BUG_ON(sizeof(CpChunkEntry) != 32);
QEMU_BUILD_BUG_ON(sizeof(CpManifestHead) != 72);

/* Segments count from 1, which leaves the small references free. */
static inline CpRef cp_ref(uint32_t segment, uint32_t ordinal)
{
    return (uint64_t)segment * CP_SEGMENT_CHUNKS + ordinal;
}

static inline uint64_t cp_ref_segment(CpRef ref)
{
    return ref / CP_SEGMENT_CHUNKS;
}

static inline uint32_t cp_ref_ordinal(CpRef ref)
{
    return ref % CP_SEGMENT_CHUNKS;
}

#endif
