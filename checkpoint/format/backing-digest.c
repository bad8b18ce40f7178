/*
 * The digest and the stamp of a backing image
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <xxhash.h>
#include "block/block-io.h"
#include "block/block_int.h"
#include "checkpoint/exports.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/cutils.h"
#include "qemu/memalign.h"
#include "qemu/units.h"
#include "system/block-backend.h"
#include "backing.h"

/* In an exact recording, each read waits for a vCPU's turn to end. */
#define READ_SIZE (4 * MiB)

static char *hash_to_text(XXH128_hash_t hash)
{
    return g_strdup_printf("%016" PRIx64 "%016" PRIx64, (uint64_t)hash.high64,
                           (uint64_t)hash.low64);
}

char *cp_digest_text(const char *text)
{
    return hash_to_text(XXH3_128bits(text, strlen(text)));
}

/* Zero blocks are left out, so it does not matter how an image stores them. */
static void hash_blocks(XXH3_state_t *state, const uint8_t *buf, int64_t offset,
                        int64_t bytes)
{
    for (int64_t at = 0; at < bytes; at += CP_BLOCK_SIZE) {
        size_t size = MIN(CP_BLOCK_SIZE, bytes - at);
        uint64_t position = cpu_to_le64(offset + at);

        if (!buffer_is_zero(buf + at, size)) {
            XXH3_128bits_update(state, &position, sizeof(position));
            XXH3_128bits_update(state, buf + at, size);
        }
    }
}

/* The BlockBackend has no variant of this that works outside coroutines. */
static int coroutine_mixed_fn block_status(BlockBackend *blk, int64_t offset,
                                           int64_t bytes, int64_t *pnum)
{
    if (qemu_in_coroutine()) {
        return blk_co_block_status_above(blk, NULL, offset, bytes, pnum, NULL,
                                         NULL);
    }
    return bdrv_block_status_above(blk_bs(blk), NULL, offset, bytes, pnum, NULL,
                                   NULL);
}

char *coroutine_mixed_fn
cp_digest_image(BlockBackend *reader, const CpBacking *backing,
                CpProgressFunc *progress, Error **errp)
{
    QEMU_AUTO_VFREE uint8_t *buf = blk_blockalign(reader, READ_SIZE);
    XXH3_state_t *state = XXH3_createState();
    char *digest = NULL;
    int64_t data_end = 0;
    int64_t bytes;
    int ret = 0;

    XXH3_128bits_reset(state);
    for (int64_t at = 0; at < backing->size && ret >= 0; at += bytes) {
        if (at >= data_end) {
            ret = block_status(reader, at, backing->size - at, &bytes);
            if (ret < 0) {
                break;
            }
            if ((ret & BDRV_BLOCK_ZERO) && bytes >= CP_BLOCK_SIZE) {
                bytes = QEMU_ALIGN_DOWN(bytes, CP_BLOCK_SIZE);
                continue;
            }
            data_end = at + bytes;
        }
        bytes = MIN(READ_SIZE, backing->size - at);
        ret = blk_pread(reader, at, bytes, buf, 0);
        hash_blocks(state, buf, at, ret < 0 ? 0 : bytes);
        if (progress) {
            progress("Checking a backing image", at, backing->size);
        }
    }

    if (ret < 0) {
        error_setg_errno(errp, -ret, "Cannot read image '%s'", backing->name);
    } else {
        digest = hash_to_text(XXH3_128bits_digest(state));
    }
    XXH3_freeState(state);
    return digest;
}

static void GRAPH_RDLOCK stamp_node(BlockDriverState *bs, GString *text)
{
    static char *process_id;
    BdrvChild *child;
    struct stat st;

    g_string_append_printf(text, "(%s %" PRId64, bdrv_get_format_name(bs) ?: "",
                           bs->total_sectors);
    if (!QLIST_EMPTY(&bs->children)) {
        /* This spells out options that change the view, such as an offset. */
        if (g_str_has_prefix(bs->filename, "json:")) {
            g_string_append(text, bs->filename);
        }
    } else if (cp_file_node_stat(bs, &st) == 0 && S_ISREG(st.st_mode)) {
        g_string_append_printf(text, " %ju %ju %jd %jd.%ld %jd.%ld",
                               (uintmax_t)st.st_dev, (uintmax_t)st.st_ino,
                               (intmax_t)st.st_size,
                               (intmax_t)st.st_mtim.tv_sec, st.st_mtim.tv_nsec,
                               (intmax_t)st.st_ctim.tv_sec, st.st_ctim.tv_nsec);
    } else {
        /* Others may change a device or a server once we have closed it. */
        process_id = process_id ?: g_uuid_string_random();
        g_string_append_printf(text, " %s %s %s %u", process_id, bs->node_name,
                               bs->filename, qatomic_read(&bs->write_gen));
    }
    QLIST_FOREACH(child, &bs->children, next) {
        stamp_node(child->bs, text);
    }
    g_string_append_c(text, ')');
}

char *cp_stamp_image(BlockDriverState *bs)
{
    g_autoptr(GString) text = g_string_new(NULL);

    GRAPH_RDLOCK_GUARD_MAINLOOP();
    bdrv_refresh_filename(bs);
    stamp_node(bs, text);
    return cp_digest_text(text->str);
}
