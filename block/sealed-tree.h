/*
 * The encrypted blocks of a sealed file, and the tree that leads to them
 *
 * Calls for one tree must not overlap, except for those that read and write.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_BLOCK_SEALED_TREE_H
#define CP_BLOCK_SEALED_TREE_H

#include <sodium.h>
#include "block/block-common.h"
#include "block/graph-lock.h"
#include "qemu/hbitmap.h"

#define BLOCK 4096
#define MAX_BLOCKS UINT32_MAX
#define NONCE_SIZE crypto_aead_xchacha20poly1305_ietf_NPUBBYTES
#define TAG_SIZE crypto_aead_xchacha20poly1305_ietf_ABYTES

/* Integers are little-endian here, also in memory. */
typedef struct QEMU_PACKED Ref {
    uint32_t place; /* in blocks; 0 if there are only zeros */
    uint8_t random[12];
    uint8_t tag[TAG_SIZE];
} Ref;

typedef struct Node Node;

typedef struct CpSealedTree {
    /* Constant once the file is open. */
    BdrvChild *file;
    uint8_t key[crypto_aead_xchacha20poly1305_ietf_KEYBYTES];

    Ref root_ref;
    Node *root;
    unsigned nodes; /* in memory */
    unsigned dirty_nodes;
    bool changed; /* set by each change, and cleared by the caller */

    uint64_t places; /* all from here on are free */
    HBitmap *free; /* of those before; NULL until cp_sealed_find_free() */
    uint64_t free_size;
    GArray *replaced; /* places that an earlier root leads to, oldest first */
} CpSealedTree;

/* @t is all zeros.  The caller then fills in the key and the root's Ref. */
void cp_sealed_tree_init(CpSealedTree *t, BdrvChild *file);
void cp_sealed_tree_destroy(CpSealedTree *t);

int coroutine_fn GRAPH_RDLOCK
cp_sealed_get(CpSealedTree *t, uint64_t block, size_t count, Ref *refs);
int coroutine_fn GRAPH_RDLOCK
cp_sealed_read(CpSealedTree *t, const Ref *refs, size_t count, uint8_t *buf);

/* Reads all nodes.  It must have succeeded before any of the calls below. */
int coroutine_fn GRAPH_RDLOCK cp_sealed_find_free(CpSealedTree *t);

/*
 * To write blocks, allocate their places, write them, and then set each one or
 * give its place back.  Writing encrypts @buf in place, and completes @refs.
 */
int cp_sealed_allocate(CpSealedTree *t, Ref *refs, size_t count);
int coroutine_fn GRAPH_RDLOCK
cp_sealed_write(CpSealedTree *t, Ref *refs, size_t count, uint8_t *buf);
int coroutine_fn GRAPH_RDLOCK
cp_sealed_set(CpSealedTree *t, uint64_t block, Ref to);
void cp_sealed_unallocate(CpSealedTree *t, const Ref *refs, size_t count);

/* Makes the blocks up to @end read as zeros. */
int coroutine_fn GRAPH_RDLOCK
cp_sealed_clear(CpSealedTree *t, uint64_t block, uint64_t end);

/* Whether the changes hold too much memory or space to wait for a flush. */
bool cp_sealed_commit_is_due(CpSealedTree *t);
/* Brings the root's Ref up to date. */
int coroutine_fn GRAPH_RDLOCK cp_sealed_write_nodes(CpSealedTree *t);
/* Free the oldest @count of @t->replaced, once no root on disk needs them. */
void cp_sealed_free_replaced(CpSealedTree *t, unsigned count);

#endif
