/*
 * A block driver with authenticated encryption; also part of qemu-cp
 *
 * A block's nonce and tag do not fit into the block, and a power cut could
 * part them from it if both were overwritten.  So nothing that is in use is
 * ever overwritten, except for the header, which lies within one sector.
 *
 * The header holds the root of the tree in sealed-tree.c, and so vouches for
 * every byte.  A commit writes the tree's changed nodes, syncs, writes the
 * header, and syncs again.  Only then are the places of replaced blocks free.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sodium.h>
#include "block/block-io.h"
#include "block/block_int.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/lockable.h"
#include "qemu/memalign.h"
#include "qemu/units.h"
#include "qobject/qdict.h"
#include "sealed-tree.h"
#include "sealed.h"

#define MAGIC "QCPSEAL\n"
#define VERSION 1
#define MAX_TRANSFER (1 * MiB)

typedef struct QEMU_PACKED Contents {
    uint64_t size;
    Ref root;
} Contents;

typedef struct QEMU_PACKED Header {
    char magic[CP_SEALED_MAGIC_SIZE];
    uint64_t version;
    uint8_t salt[32];
    uint8_t nonce[NONCE_SIZE];
    uint8_t contents[sizeof(Contents) + TAG_SIZE];
} Header;

typedef struct BDRVSealedState {
    uint8_t salt[sizeof_field(Header, salt)];

    /* Held throughout a commit, and taken before @lock. */
    CoMutex commit_lock;

    /* For the rest.  Not held while data is read, written or synced. */
    CoMutex lock;
    CpSealedTree tree;
    uint64_t size;
} BDRVSealedState;

static Header make_header(BDRVSealedState *s)
{
    Contents contents = { cpu_to_le64(s->size), s->tree.root_ref };
    Header header = { .version = cpu_to_le64(VERSION) };

    memcpy(header.magic, MAGIC, sizeof(header.magic));
    memcpy(header.salt, s->salt, sizeof(header.salt));
    randombytes_buf(header.nonce, sizeof(header.nonce));
    crypto_aead_xchacha20poly1305_ietf_encrypt(
        header.contents, NULL, (uint8_t *)&contents, sizeof(contents),
        (uint8_t *)&header, offsetof(Header, nonce), NULL, header.nonce,
        s->tree.key);
    return header;
}

static int coroutine_mixed_fn GRAPH_RDLOCK
write_header(BlockDriverState *bs, const Header *header)
{
    uint8_t sector[BDRV_SECTOR_SIZE] = {};

    memcpy(sector, header, sizeof(*header));
    return bdrv_pwrite(bs->file, 0, sizeof(sector), sector, 0);
}

static int coroutine_fn GRAPH_RDLOCK begin_writing(BlockDriverState *bs)
{
    BDRVSealedState *s = bs->opaque;
    Header header = make_header(s);

    /*
     * The last writer may have been killed before its header reached the disk.
     * The older header there still needs places that look free to us, so sync
     * first.  QEMU skips that unless we have written something.
     */
    return write_header(bs, &header) ?: bdrv_co_flush(bs->file->bs) ?:
           cp_sealed_find_free(&s->tree);
}

static void set_size(BDRVSealedState *s, uint64_t size)
{
    s->tree.changed |= size != s->size;
    s->size = size;
}

static int coroutine_fn GRAPH_RDLOCK
commit(BlockDriverState *bs, bool only_if_due)
{
    BDRVSealedState *s = bs->opaque;
    Header header;
    unsigned replaced;
    int ret;

    QEMU_LOCK_GUARD(&s->commit_lock);
    WITH_QEMU_LOCK_GUARD(&s->lock) {
        if (!s->tree.changed ||
            (only_if_due && !cp_sealed_commit_is_due(&s->tree))) {
            return 0;
        }
        ret = cp_sealed_write_nodes(&s->tree);
        if (ret < 0) {
            return ret;
        }
        header = make_header(s);
        replaced = s->tree.replaced->len;
        s->tree.changed = false;
    }

    ret = bdrv_co_flush(bs->file->bs) ?: write_header(bs, &header) ?:
          bdrv_co_flush(bs->file->bs);

    QEMU_LOCK_GUARD(&s->lock);
    if (ret < 0) {
        s->tree.changed = true;
        return ret;
    }
    cp_sealed_free_replaced(&s->tree, replaced);
    return 0;
}

/* Call this before each change; @end is the offset at which that ends. */
static int coroutine_fn GRAPH_RDLOCK
prepare_change(BlockDriverState *bs, uint64_t end)
{
    BDRVSealedState *s = bs->opaque;

    if (end > (uint64_t)MAX_BLOCKS * BLOCK) {
        return -EFBIG;
    }
    WITH_QEMU_LOCK_GUARD(&s->lock) {
        if (!s->tree.free) {
            return begin_writing(bs);
        }
        if (!cp_sealed_commit_is_due(&s->tree)) {
            return 0;
        }
    }
    return commit(bs, true);
}

static int coroutine_fn GRAPH_RDLOCK
sealed_co_preadv_part(BlockDriverState *bs, int64_t offset, int64_t bytes,
                      QEMUIOVector *qiov, size_t qiov_offset,
                      BdrvRequestFlags flags)
{
    BDRVSealedState *s = bs->opaque;
    QEMU_AUTO_VFREE uint8_t *buf = qemu_try_blockalign(bs->file->bs, bytes);
    size_t count = bytes / BLOCK;
    g_autofree Ref *refs = g_new(Ref, count);
    g_autofree Ref *tried = NULL;
    int ret;

    if (!buf) {
        return -ENOMEM;
    }
    /*
     * A block may be replaced, and its place used again, while we read it.
     * So a failure counts only if the Refs are still the same.
     */
    for (int failure = 0; ; failure = ret) {
        WITH_QEMU_LOCK_GUARD(&s->lock) {
            ret = cp_sealed_get(&s->tree, offset / BLOCK, count, refs);
        }
        if (ret < 0) {
            return ret;
        }
        if (failure && !memcmp(refs, tried, count * sizeof(Ref))) {
            return failure;
        }
        ret = cp_sealed_read(&s->tree, refs, count, buf);
        if (ret == 0) {
            qemu_iovec_from_buf(qiov, qiov_offset, buf, bytes);
            return 0;
        }
        g_free(tried);
        tried = g_memdup2(refs, count * sizeof(Ref));
    }
}

static int coroutine_fn GRAPH_RDLOCK
sealed_co_pwritev_part(BlockDriverState *bs, int64_t offset, int64_t bytes,
                       QEMUIOVector *qiov, size_t qiov_offset,
                       BdrvRequestFlags flags)
{
    BDRVSealedState *s = bs->opaque;
    QEMU_AUTO_VFREE uint8_t *buf = qemu_try_blockalign(bs->file->bs, bytes);
    size_t count = bytes / BLOCK;
    g_autofree Ref *refs = g_new(Ref, count);
    int ret = buf ? prepare_change(bs, offset + bytes) : -ENOMEM;

    WITH_QEMU_LOCK_GUARD(&s->lock) {
        ret = ret ?: cp_sealed_allocate(&s->tree, refs, count);
    }
    if (ret < 0) {
        return ret;
    }
    qemu_iovec_to_buf(qiov, qiov_offset, buf, bytes);
    ret = cp_sealed_write(&s->tree, refs, count, buf);

    QEMU_LOCK_GUARD(&s->lock);
    for (size_t i = 0; i < count; i++) {
        ret = ret ?: cp_sealed_set(&s->tree, offset / BLOCK + i, refs[i]);
        if (ret < 0) {
            cp_sealed_unallocate(&s->tree, &refs[i], count - i);
            return ret;
        }
        set_size(s, MAX(s->size, offset + (i + 1) * BLOCK));
    }
    return 0;
}

static int coroutine_fn GRAPH_RDLOCK
sealed_co_pdiscard(BlockDriverState *bs, int64_t offset, int64_t bytes)
{
    BDRVSealedState *s = bs->opaque;
    int ret = prepare_change(bs, offset + bytes);

    QEMU_LOCK_GUARD(&s->lock);
    return ret ?: cp_sealed_clear(&s->tree, DIV_ROUND_UP(offset, BLOCK),
                                  MIN(offset + bytes, s->size) / BLOCK);
}

static int coroutine_fn GRAPH_RDLOCK
sealed_co_pwrite_zeroes(BlockDriverState *bs, int64_t offset, int64_t bytes,
                        BdrvRequestFlags flags)
{
    BDRVSealedState *s = bs->opaque;
    int ret = sealed_co_pdiscard(bs, offset, bytes);

    QEMU_LOCK_GUARD(&s->lock);
    if (ret == 0) {
        set_size(s, MAX(s->size, offset + bytes));
    }
    return ret;
}

static int coroutine_fn GRAPH_RDLOCK
sealed_co_truncate(BlockDriverState *bs, int64_t offset, bool exact,
                   PreallocMode prealloc, BdrvRequestFlags flags, Error **errp)
{
    BDRVSealedState *s = bs->opaque;
    uint64_t size = ROUND_UP(offset, BLOCK);
    int ret;

    if (prealloc != PREALLOC_MODE_OFF || (exact && size != offset)) {
        error_setg(errp, "An encrypted overlay cannot be preallocated, and its "
                   "size is a multiple of %d", BLOCK);
        return -ENOTSUP;
    }
    ret = prepare_change(bs, size);

    QEMU_LOCK_GUARD(&s->lock);
    ret = ret ?: cp_sealed_clear(&s->tree, size / BLOCK, s->size / BLOCK);
    if (ret < 0) {
        error_setg_errno(errp, -ret, "Cannot resize '%s'",
                         bs->file->bs->filename);
        return ret;
    }
    set_size(s, size);
    return 0;
}

static int coroutine_fn GRAPH_RDLOCK sealed_co_flush_to_os(BlockDriverState *bs)
{
    return commit(bs, false);
}

static int64_t coroutine_fn sealed_co_getlength(BlockDriverState *bs)
{
    BDRVSealedState *s = bs->opaque;

    QEMU_LOCK_GUARD(&s->lock);
    return s->size;
}

static void sealed_refresh_limits(BlockDriverState *bs, Error **errp)
{
    bs->bl.request_alignment = BLOCK;
    bs->bl.max_transfer = MAX_TRANSFER;
}

static int sealed_open(BlockDriverState *bs, QDict *options, int flags,
                       Error **errp)
{
    BDRVSealedState *s = bs->opaque;
    int ret = bdrv_open_file_child(NULL, options, "file", bs, errp);

    if (ret < 0) {
        return ret;
    }
    qemu_co_mutex_init(&s->commit_lock);
    qemu_co_mutex_init(&s->lock);
    cp_sealed_tree_init(&s->tree, bs->file);
    bs->supported_zero_flags = BDRV_REQ_MAY_UNMAP | BDRV_REQ_NO_FALLBACK;
    bs->supported_truncate_flags = BDRV_REQ_ZERO_WRITE;
    return 0;
}

static void sealed_close(BlockDriverState *bs)
{
    BDRVSealedState *s = bs->opaque;

    cp_sealed_tree_destroy(&s->tree);
}

/* Not registered, since the key cannot be given as an option. */
static BlockDriver bdrv_sealed = {
    .format_name            = "sealed",
    .instance_size          = sizeof(BDRVSealedState),
    .is_format              = true,

    .bdrv_open              = sealed_open,
    .bdrv_close             = sealed_close,
    .bdrv_inactivate        = bdrv_flush,
    .bdrv_child_perm        = bdrv_default_perms,
    .bdrv_refresh_limits    = sealed_refresh_limits,
    .bdrv_has_zero_init     = bdrv_has_zero_init_1,
    .bdrv_co_getlength      = sealed_co_getlength,
    .bdrv_co_preadv_part    = sealed_co_preadv_part,
    .bdrv_co_pwritev_part   = sealed_co_pwritev_part,
    .bdrv_co_pwrite_zeroes  = sealed_co_pwrite_zeroes,
    .bdrv_co_pdiscard       = sealed_co_pdiscard,
    .bdrv_co_truncate       = sealed_co_truncate,
    .bdrv_co_flush_to_os    = sealed_co_flush_to_os,
};

bool cp_sealed_has_magic(const void *start, size_t size)
{
    return size >= CP_SEALED_MAGIC_SIZE &&
           !memcmp(start, MAGIC, CP_SEALED_MAGIC_SIZE);
}

static void derive_key(BDRVSealedState *s, const uint8_t *key)
{
    crypto_generichash(s->tree.key, sizeof(s->tree.key), s->salt,
                       sizeof(s->salt), key, CP_SEALED_KEY_SIZE);
}

static bool GRAPH_RDLOCK
create_file(BlockDriverState *bs, const uint8_t *key, Error **errp)
{
    BDRVSealedState *s = bs->opaque;
    Header header;
    int ret;

    randombytes_buf(s->salt, sizeof(s->salt));
    derive_key(s, key);
    header = make_header(s);
    if (bdrv_is_read_only(bs)) {
        ret = -EROFS;
    } else {
        ret = bs->file->bs->total_sectors ? -EEXIST : write_header(bs, &header);
    }
    if (ret < 0) {
        error_setg_errno(errp, -ret, "Cannot create '%s'",
                         bs->file->bs->filename);
    }
    return ret == 0;
}

static bool GRAPH_RDLOCK
read_header(BlockDriverState *bs, const uint8_t *key, Error **errp)
{
    BDRVSealedState *s = bs->opaque;
    const char *name = bs->file->bs->filename;
    Contents contents;
    Header header;
    int ret = bdrv_pread(bs->file, 0, sizeof(header), &header, 0);

    if (ret < 0) {
        error_setg_errno(errp, -ret, "Cannot read '%s'", name);
        return false;
    }
    if (!cp_sealed_has_magic(&header, sizeof(header))) {
        error_setg(errp, "'%s' is not an encrypted overlay", name);
        return false;
    }
    if (le64_to_cpu(header.version) != VERSION) {
        error_setg(errp, "'%s' is damaged, or needs a newer qemu-cp", name);
        return false;
    }
    memcpy(s->salt, header.salt, sizeof(s->salt));
    derive_key(s, key);
    if (crypto_aead_xchacha20poly1305_ietf_decrypt(
            (uint8_t *)&contents, NULL, NULL, header.contents,
            sizeof(header.contents), (uint8_t *)&header,
            offsetof(Header, nonce), header.nonce, s->tree.key) ||
        le64_to_cpu(contents.size) > (uint64_t)MAX_BLOCKS * BLOCK ||
        le64_to_cpu(contents.size) % BLOCK) {
        error_setg(errp, "'%s' is damaged, or is the overlay of a store with "
                   "another key", name);
        return false;
    }
    s->size = le64_to_cpu(contents.size);
    s->tree.root_ref = contents.root;
    bs->total_sectors = s->size / BDRV_SECTOR_SIZE;
    return true;
}

BlockDriverState *cp_sealed_open(BlockDriverState *file,
                                 const uint8_t key[CP_SEALED_KEY_SIZE],
                                 bool create, Error **errp)
{
    int flags = bdrv_is_read_only(file) ? 0 : BDRV_O_RDWR | BDRV_O_UNMAP;
    BlockDriverState *bs;
    QDict *options;
    bool ok;

    GLOBAL_STATE_CODE();
    if (sodium_init() < 0) {
        error_setg(errp, "Cannot initialize libsodium");
        return NULL;
    }
    options = qdict_new();
    qdict_put_str(options, "file", bdrv_get_node_name(file));
    bs = bdrv_new_open_driver_opts(&bdrv_sealed, NULL, options, flags, errp);
    if (!bs) {
        return NULL;
    }

    bdrv_graph_rdlock_main_loop();
    ok = create ? create_file(bs, key, errp) : read_header(bs, key, errp);
    bdrv_graph_rdunlock_main_loop();
    if (!ok) {
        bdrv_unref(bs);
        return NULL;
    }
    return bs;
}
