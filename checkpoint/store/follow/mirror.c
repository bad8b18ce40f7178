/*
 * Copying a checkpoint chunk by chunk, in as many tries as it takes
 *
 * Only what the ledger lacks is fetched.  So no earlier checkpoint has to be
 * left in the source to compare with, and it does not matter which branch a
 * checkpoint is on.  A delta's source is read from the destination.  Blocks are
 * checked, but keep their encoding.
 *
 * A try goes on past chunks that a prune has taken.  What it does get is what
 * the guest has not changed since, so the next checkpoint needs that too, and
 * each try is shorter, until one fits between two prunes.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/units.h"
#include "internal.h"

/* So many nodes are in memory at each height: the leaves of 1 GiB. */
#define NODES_AT_ONCE 4096
/* The ledger is saved once this many times its size has been fetched. */
#define SAVE_RATIO 16
#define SAVE_LEAST (1 * MiB)
/* As for a VM with "keep" */
#define LEAST_GROWTH (8 * MiB)
#define SLACK_PERCENT 25
/* See cp_mirror_collect(). */
#define BLIND_COLLECTIONS 8

struct CpMirror {
    CpStore *dest;
    CpWriter *writer;
    CpLedger *ledger;
    CpFetch fetch;
    CpGoOnFunc *go_on;
    void *opaque;

    unsigned collections; /* since the last commit; it starts as 1 */

    /* Values of @fetch.bytes */
    uint64_t saved_at;
    uint64_t collect_at;

    /* This try */
    CpPacker *packer;
    uint64_t asked_at; /* @fetch.bytes at the last call of @go_on */
    uint64_t blocks;
    Error *dest_err;
    CpRef lacking; /* a chunk that could not be had, or 0 */
    const CpWanted *nodes; /* the batch that is being read, */
    CpRef (*children)[CP_MAP_FANOUT]; /* and what is in each of them */
};

CpMirror *cp_mirror_new(CpStore *source, CpStore *dest, CpGoOnFunc *go_on,
                        void *opaque)
{
    CpMirror *m = g_new(CpMirror, 1);

    *m = (CpMirror) {
        .dest = dest,
        .writer = cp_writer_new(dest),
        .ledger = cp_ledger_new(source, dest),
        .fetch = { source, m },
        .go_on = go_on,
        .opaque = opaque,
        .collections = 1,
    };
    cp_writer_compare_bytes(m->writer);
    cp_writer_be_follower(m->writer);
    return m;
}

void cp_mirror_free(CpMirror *m)
{
    cp_writer_free(m->writer);
    cp_ledger_free(m->ledger);
    g_free(m);
}

/* Sets *@copy to what stands for @ref in the destination, if anything does. */
static bool translate(CpMirror *m, CpRef ref, int height, CpRef *copy)
{
    *copy = cp_ref_is_chunk(ref)
            ? cp_ledger_get(m->ledger, &m->packer->live, ref, height) : ref;
    return *copy || !ref;
}

static void want(CpMirror *m, GArray *wanted, CpRef ref, int height)
{
    CpWanted w = { ref, height };
    CpRef copy;

    if (!translate(m, ref, height, &copy)) {
        g_array_append_val(wanted, w);
    }
}

static GArray *wanted_new(void)
{
    return g_array_new(false, false, sizeof(CpWanted));
}

static void note_lacking(CpMirror *m, GArray *wanted)
{
    FOR_EACH_ELEMENT(const CpWanted, w, wanted) {
        m->lacking = m->lacking ?: w->done ? 0 : w->ref;
    }
}

bool cp_mirror_save(CpMirror *m, Error **errp)
{
    bool changed = m->saved_at != m->fetch.bytes;

    m->saved_at = m->fetch.bytes;
    return !changed || cp_ledger_save(m->ledger, errp);
}

/* After each read from the source */
static bool may_go_on(CpMirror *m)
{
    if (m->asked_at == m->fetch.bytes) {
        return true;
    }
    m->asked_at = m->fetch.bytes;
    if (m->fetch.bytes - m->saved_at >
        MAX(SAVE_LEAST, SAVE_RATIO * cp_ledger_bytes(m->ledger))) {
        cp_writer_share(m->writer);
        if (!cp_writer_check(m->writer, &m->dest_err) ||
            !cp_mirror_save(m, &m->dest_err)) {
            return false;
        }
    }
    return m->go_on(m->opaque, m->fetch.bytes, m->blocks);
}

/* Read a delta's source, and make @entry refer to the destination's copy. */
static bool read_source(CpMirror *m, CpRef copy, void *buf, CpChunkEntry *entry)
{
    CpChunkEntry its;

    if (!cp_appender_flush_ref(m->packer->app, copy, &m->dest_err) ||
        !cp_chunk_entry(m->dest, copy, &its, &m->dest_err) ||
        !cp_store_read_blocks(m->dest, &copy, 1, buf, &m->dest_err)) {
        return false;
    }
    entry->source = cpu_to_le64(copy);
    entry->depth = its.depth + 1;
    return true;
}

static CpTaken take_block(void *opaque, CpWanted *w, const CpEncoded *chunk)
{
    CpMirror *m = opaque;
    uint8_t source[CP_BLOCK_SIZE], block[CP_BLOCK_SIZE];
    CpEncoded ours = *chunk;
    CpRef copy;

    if (!may_go_on(m)) {
        return CP_TAKE_NO_MORE;
    }
    if (chunk->entry.depth) {
        if (!translate(m, le64_to_cpu(chunk->entry.source), 0, &copy)) {
            return CP_TAKE_LATER;
        }
        if (!read_source(m, copy, source, &ours.entry)) {
            return CP_TAKE_NO_MORE;
        }
    }
    if (cp_chunk_expand(m->fetch.store, chunk, source, block,
                        sizeof(block)) != sizeof(block)) {
        return CP_TAKE_GARBLED;
    }
    /* The destination may have had that source already, as a deeper delta. */
    if (ours.entry.depth > CP_DEPTH_MAX) {
        ours = cp_encode(m->packer->encoder, CP_ENCODING_ZSTD, block,
                         sizeof(block), NULL);
    }
    if (!cp_packer_put_encoded(m->packer,
                               &(CpPiece) { block, sizeof(block), &copy },
                               &ours, &m->dest_err)) {
        return CP_TAKE_NO_MORE;
    }
    cp_ledger_put(m->ledger, w->ref, 0, copy);
    m->blocks++;
    return CP_TAKEN;
}

/* Read the entries of @blocks, and add the sources that are still needed. */
static bool list_blocks(CpMirror *m, GArray *blocks, int depth, Error **errp)
{
    g_autoptr(GArray) sources = wanted_new();

    if (!cp_fetch_entries(&m->fetch, blocks, errp)) {
        return false;
    }
    FOR_EACH_ELEMENT(const CpWanted, w, blocks) {
        if (w->entry.depth && depth) {
            want(m, sources, le64_to_cpu(w->entry.source), 0);
        }
    }
    if (!sources->len) {
        return true;
    }
    cp_wanted_sort(sources);
    if (!list_blocks(m, sources, depth - 1, errp)) {
        return false;
    }
    g_array_append_vals(blocks, sources->data, sources->len);
    cp_wanted_sort(blocks);
    return true;
}

static bool copy_blocks(CpMirror *m, GArray *blocks, Error **errp)
{
    if (!list_blocks(m, blocks, CP_DEPTH_MAX, errp)) {
        return false;
    }
    /* A source comes before its delta, unless another writer has stored it. */
    for (int pass = 0; pass <= CP_DEPTH_MAX; pass++) {
        uint64_t before = m->blocks;

        if (!cp_fetch_chunks(&m->fetch, blocks, take_block, errp)) {
            return false;
        }
        if (m->blocks == before) {
            break;
        }
    }
    note_lacking(m, blocks);
    return true;
}

static CpTaken take_node(void *opaque, CpWanted *w, const CpEncoded *chunk)
{
    CpMirror *m = opaque;
    uint8_t buf[CP_NODE_MAX];
    ssize_t size = cp_chunk_expand(m->fetch.store, chunk, NULL, buf,
                                   sizeof(buf));

    if (!may_go_on(m)) {
        return CP_TAKE_NO_MORE;
    }
    return size >= 0 &&
           cp_node_decode(m->children[w - m->nodes], buf, buf + size)
           ? CP_TAKEN : CP_TAKE_GARBLED;
}

/* This does nothing unless all of the node's @children have arrived. */
static bool put_node(CpMirror *m, const CpWanted *node, const CpRef *children)
{
    CpRef copies[CP_MAP_FANOUT], copy;
    uint8_t buf[CP_NODE_MAX];
    CpPiece piece = { buf, .ref = &copy };

    for (int i = 0; i < CP_MAP_FANOUT; i++) {
        if (!translate(m, children[i], node->height - 1, &copies[i])) {
            return true;
        }
    }
    piece.size = cp_node_encode(copies, buf);
    if (!cp_packer_put(m->packer, &piece, 1, CP_ENCODING_LZ4, &m->dest_err)) {
        return false;
    }
    cp_ledger_put(m->ledger, node->ref, node->height, copy);
    return true;
}

static bool copy_trees(CpMirror *m, GArray *roots, Error **errp);

static bool copy_nodes(CpMirror *m, GArray *nodes, Error **errp)
{
    g_autofree CpRef (*children)[CP_MAP_FANOUT] =
        g_malloc_n(nodes->len, sizeof(*children));
    g_autoptr(GArray) below = wanted_new();
    const CpWanted *all = (CpWanted *)nodes->data;

    m->nodes = all;
    m->children = children;
    if (!cp_fetch_entries(&m->fetch, nodes, errp) ||
        !cp_fetch_chunks(&m->fetch, nodes, take_node, errp)) {
        return false;
    }
    note_lacking(m, nodes);
    for (unsigned i = 0; i < nodes->len; i++) {
        for (int j = 0; all[i].done && j < CP_MAP_FANOUT; j++) {
            want(m, below, children[i][j], all[i].height - 1);
        }
    }
    if (!copy_trees(m, below, errp)) {
        return false;
    }
    for (unsigned i = 0; i < nodes->len; i++) {
        if (all[i].done && !put_node(m, &all[i], children[i])) {
            return false;
        }
    }
    return true;
}

/*
 * Copy what can be had of @roots and of all below them.  All maps are walked
 * together, a level at a time, since that takes the fewest requests.
 */
static bool copy_trees(CpMirror *m, GArray *roots, Error **errp)
{
    g_autoptr(GArray) nodes = wanted_new();
    g_autoptr(GArray) blocks = wanted_new();

    cp_wanted_sort(roots);
    FOR_EACH_ELEMENT(const CpWanted, w, roots) {
        if (w->height) {
            want(m, nodes, w->ref, w->height);
        }
        if (nodes->len == NODES_AT_ONCE) {
            if (!copy_nodes(m, nodes, errp)) {
                return false;
            }
            g_array_set_size(nodes, 0);
        }
    }
    if (nodes->len && !copy_nodes(m, nodes, errp)) {
        return false;
    }
    FOR_EACH_ELEMENT(const CpWanted, w, roots) {
        if (!w->height) {
            want(m, blocks, w->ref, 0);
        }
    }
    return copy_blocks(m, blocks, errp);
}

/* Give the transaction @manifest's maps, if all of them can be had. */
static bool copy_maps(CpMirror *m, const CpManifest *manifest, Error **errp)
{
    g_autoptr(GList) names = cp_manifest_names(manifest);
    g_autoptr(GArray) roots = wanted_new();

    for (GList *name = names; name; name = name->next) {
        const CpMapRoot *root = cp_manifest_map(manifest, name->data, NULL);

        want(m, roots, root->ref, cp_map_height(root->size));
    }
    if (!copy_trees(m, roots, errp)) {
        return false;
    }
    for (GList *name = names; name; name = name->next) {
        CpMapRoot root = *cp_manifest_map(manifest, name->data, NULL);

        if (!translate(m, root.ref, cp_map_height(root.size), &root.ref)) {
            cp_store_damaged(m->fetch.store, errp, "chunk %u of segment %08"
                             PRIx64 " is missing or fails its checksum",
                             cp_ref_ordinal(m->lacking),
                             cp_ref_segment(m->lacking));
            return false;
        }
        cp_writer_map(m->writer, name->data, root);
    }
    return true;
}

CpMirrored cp_mirror_copy(CpMirror *m, CpManifest *manifest, Error **errp)
{
    g_autoptr(Error) err = NULL;
    bool whole;

    m->packer = cp_writer_packer(m->writer, errp);
    if (!m->packer) {
        return CP_MIRROR_FAILED;
    }
    m->blocks = m->lacking = 0;
    cp_ledger_rely_on(m->ledger, manifest);
    whole = copy_maps(m, manifest, &err);
    /* Files that a prune replaces keep their space while they are open. */
    cp_segments_close(m->fetch.store);
    if (m->dest_err) {
        error_propagate(errp, g_steal_pointer(&m->dest_err));
        return CP_MIRROR_FAILED;
    }
    if (whole ? !cp_writer_commit(m->writer, manifest, 0, errp)
              : !cp_writer_suspend(m->writer, errp)) {
        return CP_MIRROR_FAILED;
    }
    /* The writer keeps the manifest; its pin would bar copying it again. */
    g_clear_pointer(&manifest->pin, cp_pin_unref);
    m->collections = whole ? 0 : m->collections;
    if (err) {
        error_propagate(errp, g_steal_pointer(&err));
        return CP_MIRROR_UNREAD;
    }
    return whole ? CP_MIRRORED : CP_MIRROR_HALTED;
}

bool cp_mirror_has_grown(CpMirror *m)
{
    return m->fetch.bytes > m->collect_at;
}

/*
 * A block that the source still has may be in its next checkpoint, so its copy
 * is spared.  If the source's list of live chunks cannot be read, all copies
 * are spared, except in the first collection after a commit and, to bound the
 * space, in one of every BLIND_COLLECTIONS.
 */
bool cp_mirror_collect(CpMirror *m, bool thorough, Error **errp)
{
    bool blind;
    g_autoptr(GArray) spared = cp_ledger_tidy(m->ledger, &blind);
    CpCollection collection = { .slack_percent = SLACK_PERCENT };

    if (!thorough && (!blind || m->collections % BLIND_COLLECTIONS)) {
        collection.spared = spared;
    }
    m->collections++;
    if (!cp_store_collect(m->dest, &collection, errp)) {
        return false;
    }
    m->collect_at = m->fetch.bytes +
                    MAX(LEAST_GROWTH,
                        (collection.live_bytes + collection.catalog_bytes) / 2);
    return true;
}
