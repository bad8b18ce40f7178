/*
 * The encrypted blocks of a sealed file, and the tree that leads to them
 *
 * Blocks are always written to free places of the file.  A Ref holds the
 * place, nonce and tag of one, and a radix tree leads from a block's number to
 * its Ref.  The tree's nodes are such blocks too, with their Refs in their
 * parents.  So the root's Ref vouches for every byte, and no block can stand
 * in for another, or for a later one of its own number.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block-io.h"
#include "block/block_int.h"
#include "qemu/bswap.h"
#include "qemu/cutils.h"
#include "qemu/memalign.h"
#include "qemu/units.h"
#include "sealed-tree.h"

#define FANOUT_BITS 7
#define FANOUT (1 << FANOUT_BITS)
#define ROOT_LEVEL 4 /* leaves have level 0 */

/* At most so many clean nodes stay in memory, and as many dirty ones. */
#define MAX_NODES (32 * MiB / BLOCK)
/* Limits how much the file outgrows its data if the guest never flushes. */
#define MAX_REPLACED (64 * MiB / BLOCK)

QEMU_BUILD_BUG_ON(FANOUT * sizeof(Ref) != BLOCK);

struct Node {
    Ref refs[FANOUT];
    bool dirty; /* then so is its parent */
    Node *children[]; /* those in memory; a leaf has no such array */
};

static uint32_t place_of(const Ref *ref)
{
    return le32_to_cpu(ref->place);
}

/* The place makes it unique, so a request needs only one random number. */
static void make_nonce(uint8_t *nonce, const Ref *ref)
{
    memset(nonce, 0, NONCE_SIZE);
    memcpy(nonce, ref, offsetof(Ref, tag));
}

static void seal(CpSealedTree *t, Ref *ref, uint8_t *block)
{
    uint8_t nonce[NONCE_SIZE];

    make_nonce(nonce, ref);
    crypto_aead_xchacha20poly1305_ietf_encrypt_detached(
        block, ref->tag, NULL, block, BLOCK, NULL, 0, NULL, nonce, t->key);
}

static bool unseal(CpSealedTree *t, const Ref *ref, uint8_t *block)
{
    uint8_t nonce[NONCE_SIZE];

    make_nonce(nonce, ref);
    return !crypto_aead_xchacha20poly1305_ietf_decrypt_detached(
        block, NULL, block, BLOCK, ref->tag, NULL, 0, nonce, t->key);
}

/* How many of @refs, from the first on, lie one after another in the file. */
static size_t run_length(const Ref *refs, size_t count)
{
    size_t n = 1;

    while (n < count && place_of(&refs[n]) == place_of(refs) + (uint64_t)n) {
        n++;
    }
    return n;
}

int coroutine_fn
cp_sealed_read(CpSealedTree *t, const Ref *refs, size_t count, uint8_t *buf)
{
    for (size_t i = 0, n; i < count; i += n) {
        int64_t place = place_of(&refs[i]);
        int ret;

        if (!place) {
            n = 1;
            memset(buf + i * BLOCK, 0, BLOCK);
            continue;
        }
        n = run_length(&refs[i], count - i);
        ret = bdrv_co_pread(t->file, place * BLOCK, n * BLOCK, buf + i * BLOCK,
                            0);
        if (ret < 0) {
            return ret;
        }
        for (size_t j = i; j < i + n; j++) {
            if (!unseal(t, &refs[j], buf + j * BLOCK)) {
                return -EIO;
            }
        }
    }
    return 0;
}

int coroutine_fn
cp_sealed_write(CpSealedTree *t, Ref *refs, size_t count, uint8_t *buf)
{
    uint8_t random[sizeof(refs->random)];
    int ret = 0;

    randombytes_buf(random, sizeof(random));
    for (size_t i = 0; i < count; i++) {
        memcpy(refs[i].random, random, sizeof(random));
        seal(t, &refs[i], buf + i * BLOCK);
    }
    for (size_t i = 0, n; i < count && ret >= 0; i += n) {
        n = run_length(&refs[i], count - i);
        ret = bdrv_co_pwrite(t->file, (int64_t)place_of(&refs[i]) * BLOCK,
                             n * BLOCK, buf + i * BLOCK, 0);
    }
    return ret;
}

int cp_sealed_allocate(CpSealedTree *t, Ref *refs, size_t count)
{
    if (t->places + count > MAX_BLOCKS) {
        return -EFBIG;
    }
    for (size_t i = 0; i < count; i++) {
        int64_t place = hbitmap_next_dirty(t->free, 0, INT64_MAX);

        if (place < 0) {
            place = t->places++;
        } else {
            hbitmap_reset(t->free, place, 1);
        }
        refs[i].place = cpu_to_le32(place);
    }
    if (t->places > t->free_size) {
        t->free_size = 2 * t->places;
        hbitmap_truncate(t->free, t->free_size);
    }
    return 0;
}

void cp_sealed_unallocate(CpSealedTree *t, const Ref *refs, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        hbitmap_set(t->free, place_of(&refs[i]), 1);
    }
}

static void replace(CpSealedTree *t, Ref *ref, Ref by)
{
    uint32_t place = place_of(ref);

    if (place) {
        g_array_append_val(t->replaced, place);
    }
    *ref = by;
}

/* Brings the node that @ref leads to into *@node, unless it is there. */
static int coroutine_fn GRAPH_RDLOCK
load_node(CpSealedTree *t, const Ref *ref, int level, Node **node)
{
    g_autofree Node *new = NULL;
    int ret;

    if (*node) {
        return 0;
    }
    new = g_malloc0(sizeof(Node) + (level ? FANOUT * sizeof(Node *) : 0));
    ret = cp_sealed_read(t, ref, 1, (uint8_t *)new->refs);
    if (ret == 0) {
        *node = g_steal_pointer(&new);
        t->nodes++;
    }
    return ret;
}

static void drop_nodes(CpSealedTree *t, Node **node, int level,
                       bool dirty_too)
{
    if (!*node) {
        return;
    }
    for (int i = 0; level && i < FANOUT; i++) {
        drop_nodes(t, &(*node)->children[i], level - 1, dirty_too);
    }
    if (dirty_too || !(*node)->dirty) {
        g_clear_pointer(node, g_free);
        t->nodes--;
    }
}

/* Points *@found at the Ref of @block, until the next call. */
static int coroutine_fn GRAPH_RDLOCK
find_ref(CpSealedTree *t, uint64_t block, bool to_change, Ref **found)
{
    Node **node = &t->root;
    Ref *ref = &t->root_ref;

    if (t->nodes - t->dirty_nodes > MAX_NODES) {
        drop_nodes(t, node, ROOT_LEVEL, false);
    }
    for (int level = ROOT_LEVEL; level >= 0; level--) {
        int index = (block >> (level * FANOUT_BITS)) % FANOUT;
        int ret = load_node(t, ref, level, node);

        if (ret < 0) {
            return ret;
        }
        if (to_change && !(*node)->dirty) {
            (*node)->dirty = true;
            t->dirty_nodes++;
            t->changed = true;
        }
        ref = &(*node)->refs[index];
        node = level ? &(*node)->children[index] : NULL;
    }
    *found = ref;
    return 0;
}

int coroutine_fn
cp_sealed_clear(CpSealedTree *t, uint64_t block, uint64_t end)
{
    for (; block < end; block++) {
        Ref *ref;
        int ret = find_ref(t, block, false, &ref);

        if (ret == 0 && ref->place) {
            ret = find_ref(t, block, true, &ref);
        }
        if (ret < 0) {
            return ret;
        }
        replace(t, ref, (Ref) {});
    }
    return 0;
}

static int coroutine_fn GRAPH_RDLOCK
write_nodes(CpSealedTree *t, Ref *ref, int level, Node *node, uint8_t *buf)
{
    Ref new = {};
    int ret;

    if (!node || !node->dirty) {
        return 0;
    }
    for (int i = 0; level && i < FANOUT; i++) {
        ret = write_nodes(t, &node->refs[i], level - 1, node->children[i],
                          buf);
        if (ret < 0) {
            return ret;
        }
    }
    if (!buffer_is_zero(node->refs, BLOCK)) {
        ret = cp_sealed_allocate(t, &new, 1);
        if (ret < 0) {
            return ret;
        }
        memcpy(buf, node->refs, BLOCK);
        ret = cp_sealed_write(t, &new, 1, buf);
        if (ret < 0) {
            cp_sealed_unallocate(t, &new, 1);
            return ret;
        }
    }
    replace(t, ref, new);
    node->dirty = false;
    t->dirty_nodes--;
    return 0;
}

/* Takes @ref's place, and all that it leads to, out of the free ones. */
static int coroutine_fn GRAPH_RDLOCK
mark_used(CpSealedTree *t, const Ref *ref, int level)
{
    g_autofree Ref *refs = NULL;
    int ret;

    if (!ref->place) {
        return 0;
    }
    if (place_of(ref) >= t->places) {
        return -EIO;
    }
    hbitmap_reset(t->free, place_of(ref), 1);
    if (level < 0) {
        return 0;
    }
    refs = g_new(Ref, FANOUT);
    ret = cp_sealed_read(t, ref, 1, (uint8_t *)refs);
    for (int i = 0; i < FANOUT && ret == 0; i++) {
        ret = mark_used(t, &refs[i], level - 1);
    }
    return ret;
}

int coroutine_fn cp_sealed_find_free(CpSealedTree *t)
{
    int64_t length = bdrv_co_getlength(t->file->bs);
    int ret;

    if (length < 0) {
        return length;
    }
    t->places = t->free_size = MIN(MAX(length / BLOCK, 1), MAX_BLOCKS);
    t->free = hbitmap_alloc(t->free_size, 0);
    hbitmap_set(t->free, 1, t->places - 1);
    ret = mark_used(t, &t->root_ref, ROOT_LEVEL);
    if (ret < 0) {
        g_clear_pointer(&t->free, hbitmap_free);
    }
    return ret;
}

int coroutine_fn
cp_sealed_get(CpSealedTree *t, uint64_t block, size_t count, Ref *refs)
{
    for (size_t i = 0; i < count; i++) {
        Ref *ref;
        int ret = find_ref(t, block + i, false, &ref);

        if (ret < 0) {
            return ret;
        }
        refs[i] = *ref;
    }
    return 0;
}

int coroutine_fn cp_sealed_set(CpSealedTree *t, uint64_t block, Ref to)
{
    Ref *ref;
    int ret = find_ref(t, block, true, &ref);

    if (ret == 0) {
        replace(t, ref, to);
    }
    return ret;
}

bool cp_sealed_commit_is_due(CpSealedTree *t)
{
    return t->replaced->len > MAX_REPLACED || t->dirty_nodes > MAX_NODES;
}

int coroutine_fn cp_sealed_write_nodes(CpSealedTree *t)
{
    QEMU_AUTO_VFREE uint8_t *buf = qemu_blockalign(t->file->bs, BLOCK);

    return write_nodes(t, &t->root_ref, ROOT_LEVEL, t->root, buf);
}

void cp_sealed_free_replaced(CpSealedTree *t, unsigned count)
{
    for (unsigned i = 0; i < count; i++) {
        hbitmap_set(t->free, g_array_index(t->replaced, uint32_t, i), 1);
    }
    g_array_remove_range(t->replaced, 0, count);
}

void cp_sealed_tree_init(CpSealedTree *t, BdrvChild *file)
{
    t->file = file;
    t->replaced = g_array_new(false, false, sizeof(uint32_t));
}

void cp_sealed_tree_destroy(CpSealedTree *t)
{
    drop_nodes(t, &t->root, ROOT_LEVEL, true);
    g_clear_pointer(&t->free, hbitmap_free);
    g_array_unref(t->replaced);
    sodium_memzero(t->key, sizeof(t->key));
}
