/*
 * Block maps
 *
 * A map is a radix tree whose nodes are chunks that hold 64 references each.
 * A leaf refers to blocks, any other node to nodes; CP_REF_ZERO and
 * CP_REF_BACKING may stand for a whole subtree.  Changing a block stores one
 * node a level and shares the rest, so every checkpoint has a complete map,
 * and finding a block never depends on how many checkpoints came before.
 *
 * Neighbouring blocks tend to be stored together, so a node holds each
 * reference as a varint of its difference from the one before: about a byte.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/host-utils.h"
#include "internal.h"

#define READ_BATCH 256

typedef struct CpNode {
    /*
     * A bit for each of @refs that has changed, or whose child has.  With any,
     * the parent's reference to this node is out of date.
     */
    uint64_t dirty;
    CpRef refs[CP_MAP_FANOUT];
    struct CpNode *children[]; /* NULL unless loaded; leaves have no array */
} Node;

int cp_map_height(uint64_t size)
{
    int height = 1;

    assert(size <= CP_MAP_SIZE_MAX);
    while (cp_map_span(height) < DIV_ROUND_UP(size, CP_BLOCK_SIZE)) {
        height++;
    }
    return height;
}

size_t cp_node_encode(const CpRef *refs, uint8_t *buf)
{
    uint8_t *p = buf;
    CpRef previous = 0;

    for (int i = 0; i < CP_MAP_FANOUT; i++) {
        int64_t delta = refs[i] - previous;
        uint64_t zigzag = (uint64_t)delta << 1 ^ delta >> 63;

        for (; zigzag >= 0x80; zigzag >>= 7) {
            *p++ = zigzag | 0x80;
        }
        *p++ = zigzag;
        previous = refs[i];
    }
    return p - buf;
}

bool cp_node_decode(CpRef *refs, const uint8_t *p, const uint8_t *end)
{
    CpRef previous = 0;

    for (int i = 0; i < CP_MAP_FANOUT; i++) {
        uint64_t zigzag = 0;
        int shift = 0;

        do {
            if (p == end || shift >= 64) {
                return false;
            }
            zigzag |= (uint64_t)(*p & 0x7f) << shift;
            shift += 7;
        } while (*p++ & 0x80);
        previous += zigzag >> 1 ^ -(zigzag & 1);
        refs[i] = previous;
    }
    return p == end;
}

bool cp_node_read(CpStore *store, CpRef ref, CpRef *refs, Error **errp)
{
    uint8_t buf[CP_NODE_MAX];
    ssize_t size;

    if (!cp_ref_is_chunk(ref)) {
        for (int i = 0; i < CP_MAP_FANOUT; i++) {
            refs[i] = ref;
        }
        return true;
    }
    size = cp_chunk_read(store, ref, buf, sizeof(buf), errp);
    if (size >= 0 && !cp_node_decode(refs, buf, buf + size)) {
        cp_store_damaged(store, errp, "a block map is malformed");
        return false;
    }
    return size >= 0;
}

static Node *node_load(CpMap *map, CpRef ref, int height, Error **errp)
{
    size_t children = height > 1 ? CP_MAP_FANOUT : 0;
    g_autofree Node *node = g_malloc0(sizeof(Node) + children * sizeof(Node *));

    return cp_node_read(map->store, ref, node->refs, errp)
           ? g_steal_pointer(&node) : NULL;
}

static void node_free(Node *node, int height)
{
    for (int i = 0; node && height > 1 && i < CP_MAP_FANOUT; i++) {
        node_free(node->children[i], height - 1);
    }
    g_free(node);
}

CpMap *cp_map_open(CpStore *store, CpMapRoot root)
{
    CpMap *map = g_new0(CpMap, 1);

    map->store = cp_store_ref(store);
    map->entry.root = root;
    map->height = cp_map_height(root.size);
    return map;
}

void cp_map_free(CpMap *map)
{
    node_free(map->top, map->height);
    cp_store_unref(map->store);
    g_free(map);
}

bool cp_map_lookup(CpMap *map, uint64_t block, CpRef *ref, uint64_t *run,
                   Error **errp)
{
    Node **node = &map->top;
    int height = map->height;

    assert(block < cp_map_span(height));
    *ref = map->entry.root.ref;
    while (height > 0 && (*node || cp_ref_is_chunk(*ref))) {
        int i;

        *node = *node ?: node_load(map, *ref, height, errp);
        if (!*node) {
            return false;
        }
        height--;
        i = block >> (height * CP_MAP_FANOUT_BITS) & (CP_MAP_FANOUT - 1);
        *ref = (*node)->refs[i];
        if (height > 0) {
            node = &(*node)->children[i];
        }
    }
    *run = cp_map_span(height) - (block & (cp_map_span(height) - 1));
    return true;
}

bool cp_map_refs(CpMap *map, uint64_t block, size_t count, CpRef *refs,
                 Error **errp)
{
    for (size_t i = 0; i < count;) {
        uint64_t run;

        if (!cp_map_lookup(map, block + i, &refs[i], &run, errp)) {
            return false;
        }
        for (i++; --run && i < count; i++) {
            refs[i] = refs[i - 1];
        }
    }
    return true;
}

bool cp_map_read(CpMap *map, uint64_t block, size_t count, void *buf,
                 Error **errp)
{
    while (count) {
        size_t n = MIN(count, READ_BATCH);
        CpRef refs[READ_BATCH];

        if (!cp_map_refs(map, block, n, refs, errp) ||
            !cp_store_read_blocks(map->store, refs, n, buf, errp)) {
            return false;
        }
        block += n;
        count -= n;
        buf += n * CP_BLOCK_SIZE;
    }
    return true;
}

GBytes *cp_store_read_blob(CpStore *store, const CpManifest *manifest,
                           const char *name, size_t limit, Error **errp)
{
    const CpMapRoot *root = cp_manifest_map(manifest, name, errp);
    g_autoptr(CpMap) map = NULL;
    g_autofree void *data = NULL;
    size_t blocks;

    if (!root) {
        return NULL;
    }
    blocks = DIV_ROUND_UP(root->size, CP_BLOCK_SIZE);
    if (root->size <= limit) {
        data = g_try_malloc_n(MAX(blocks, 1), CP_BLOCK_SIZE);
    }
    if (!data) {
        error_setg(errp, "Part '%s' of checkpoint %" PRId64 " is too large: %"
                   PRIu64 " bytes", name, manifest->id, root->size);
        return NULL;
    }
    map = cp_map_open(store, *root);
    if (!cp_map_read(map, 0, blocks, data, errp)) {
        return NULL;
    }
    return g_bytes_new_take(g_steal_pointer(&data), root->size);
}

/* Set blocks [@first, @end) of the subtree that *@ref and *@nodep stand for. */
static bool fill(CpMap *map, CpRef *ref, Node **nodep, int height,
                 uint64_t first, uint64_t end, CpRef value, Error **errp)
{
    uint64_t each = cp_map_span(height - 1);
    Node *node;

    if (end - first == cp_map_span(height)) {
        node_free(g_steal_pointer(nodep), height);
        *ref = value;
        return true;
    }
    node = *nodep = *nodep ?: node_load(map, *ref, height, errp);
    if (!node) {
        return false;
    }

    for (uint64_t i = first / each; i * each < end; i++) {
        uint64_t start = i * each;

        node->dirty |= 1ULL << i;
        if (height == 1) {
            node->refs[i] = value;
        } else if (!fill(map, &node->refs[i], &node->children[i], height - 1,
                         MAX(first, start) - start, MIN(end - start, each),
                         value, errp)) {
            return false;
        }
    }
    return true;
}

bool cp_map_fill(CpMap *map, uint64_t block, uint64_t count, CpRef ref,
                 Error **errp)
{
    assert(count == 1 || !cp_ref_is_chunk(ref));
    assert(block + count <= DIV_ROUND_UP(map->entry.root.size, CP_BLOCK_SIZE));
    return fill(map, &map->entry.root.ref, &map->top, map->height, block,
                block + count, ref, errp);
}

/* Do all its references say the same, and without a chunk? */
static bool is_uniform(const Node *node)
{
    return !cp_ref_is_chunk(node->refs[0]) &&
           !memcmp(node->refs, node->refs + 1,
                   sizeof(node->refs) - sizeof(node->refs[0]));
}

/*
 * Of @nodes, which are siblings at @height, store those that have a bit in
 * @dirty, and set their @refs.
 */
static bool flush(Node **nodes, CpRef *refs, uint64_t dirty, int height,
                  CpPacker *packer, Error **errp)
{
    g_autofree uint8_t *buf = g_malloc(ctpop64(dirty) * CP_NODE_MAX);
    CpPiece pieces[CP_MAP_FANOUT];
    size_t count = 0;

    for (; dirty; dirty &= dirty - 1) {
        int i = ctz64(dirty);
        Node *node = nodes[i];
        uint8_t *data = buf + count * CP_NODE_MAX;

        if (!node || !node->dirty) {
            continue;
        }
        if (height > 1 && !flush(node->children, node->refs, node->dirty,
                                 height - 1, packer, errp)) {
            return false;
        }
        node->dirty = 0;
        if (is_uniform(node)) {
            refs[i] = node->refs[0];
        } else {
            pieces[count++] =
                (CpPiece) { data, cp_node_encode(node->refs, data), &refs[i] };
        }
    }
    return cp_packer_put(packer, pieces, count, CP_ENCODING_LZ4, errp);
}

bool cp_map_flush(CpMap *map, CpPacker *packer, Error **errp)
{
    return flush(&map->top, &map->entry.root.ref, 1, map->height, packer, errp);
}
