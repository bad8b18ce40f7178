/*
 * The store's bytes on disk, as docs/store-format.md describes them
 *
 * Integers are little-endian.  A "check" is XXH3-64 of the bytes before it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_STORE_FORMAT_H
#define CHECKPOINT_STORE_FORMAT_H

#include "checkpoint/store.h"

#define CP_STORE_MAGIC "QEMU-CP\n"
#define CP_SEGMENT_MAGIC "QCP-SEG\n"
#define CP_FORMAT_VERSION 1

#define CP_HEADER_FILE "header"
#define CP_CATALOG_FILE "catalog"
#define CP_SEGMENT_DIR "segments"

#define CP_SECRET_SIZE 192
#define CP_SEGMENT_CHUNKS 32768
#define CP_CHUNK_MAX UINT16_MAX
#define CP_MAP_FANOUT_BITS 6
#define CP_MAP_FANOUT (1 << CP_MAP_FANOUT_BITS)

typedef struct CpHash {
    uint64_t low;
    uint64_t high;
} CpHash;

typedef struct CpStoreHeader {
    char magic[8];
    uint32_t version;
    uint32_t reserved;
    uint8_t secret[CP_SECRET_SIZE];
    uint64_t check;
} CpStoreHeader;

/* The catalog has one slot for each id.  All zeros: taken, not committed. */
#define CP_SLOT_COMMITTED 1

typedef struct CpSlot {
    uint32_t type;
    uint32_t label_hash;
    uint64_t id;
    uint64_t manifest;
    uint64_t stored_bytes;
    uint64_t write_us;
    uint64_t reserved[2];
    uint64_t check;
} CpSlot;

/* A segment is this header, room for CP_SEGMENT_CHUNKS entries, then data. */
typedef struct CpSegmentHeader {
    char magic[8];
    uint32_t number;
    uint32_t durable; /* at least this many chunks are synced and will stay */
    uint64_t check;
} CpSegmentHeader;

enum {
    CP_ENCODING_RAW = 1,
    CP_ENCODING_LZ4 = 2,
};

typedef struct CpChunkEntry {
    CpHash hash; /* of the decoded bytes */
    uint32_t offset;
    uint16_t size;
    uint8_t encoding;
    uint8_t reserved;
} CpChunkEntry;

#define CP_ENTRY_OFFSET(ordinal) \
    (sizeof(CpSegmentHeader) + (uint64_t)(ordinal) * sizeof(CpChunkEntry))
#define CP_DATA_OFFSET CP_ENTRY_OFFSET(CP_SEGMENT_CHUNKS)

/* A manifest is this head, the label, then a CpManifestMap and name each. */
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
} CpManifestHead;

typedef struct QEMU_PACKED CpManifestMap {
    uint64_t size;
    uint64_t root;
    uint16_t name_size;
} CpManifestMap;

QEMU_BUILD_BUG_ON(sizeof(CpStoreHeader) != 216);
QEMU_BUILD_BUG_ON(sizeof(CpSlot) != 64);
QEMU_BUILD_BUG_ON(sizeof(CpSegmentHeader) != 24);
QEMU_BUILD_BUG_ON(sizeof(CpChunkEntry) != 24);
QEMU_BUILD_BUG_ON(sizeof(CpManifestHead) != 64);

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

static inline bool cp_ref_is_chunk(CpRef ref)
{
    return ref > CP_REF_BACKING;
}

#endif
