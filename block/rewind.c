/*
 * Finding what must be written to bring a drive's image to a checkpoint
 *
 * In a rollback, that is among the blocks that the guest has written since the
 * last checkpoint and those in which the two maps differ.  Otherwise it is
 * among those that either side holds.  These are compared, and only real
 * differences are written, so that a sparse image or an overlay stays as small
 * as it was.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/dirty-bitmap.h"
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "qemu/memalign.h"
#include "qemu/units.h"
#include "disks.h"

#define READ_SIZE (1 * MiB)

typedef struct Range {
    int64_t start;
    int64_t end;
} Range;

typedef struct Comparison {
    const CpRewind *rewind;
    CpJournal *journal;
    bool begun; /* the journal has a section for this drive */
    GArray *suspects; /* of Range; a bitmap would grow with the disk */
    BlockBackend *present;
    BlockBackend *wanted;
} Comparison;

/* Note a range that may differ, and so has to be compared. */
static void suspect(Comparison *c, int64_t offset, int64_t bytes)
{
    Range range = { ROUND_DOWN(offset, CP_BLOCK_SIZE),
                    ROUND_UP(offset + bytes, CP_BLOCK_SIZE) };
    GArray *all = c->suspects;
    Range *last = all->len ? &g_array_index(all, Range, all->len - 1) : NULL;

    if (last && last->end == range.start) {
        last->end = range.end;
    } else {
        g_array_append_val(all, range);
    }
}

static bool suspect_blocks(void *opaque, uint64_t block, uint64_t count,
                           CpRef a, CpRef b, Error **errp)
{
    suspect(opaque, block * CP_BLOCK_SIZE, count * CP_BLOCK_SIZE);
    return true;
}

static bool suspect_changes(Comparison *c, Error **errp)
{
    const CpRewind *r = c->rewind;
    int64_t offset = 0, bytes;

    for (; bdrv_dirty_bitmap_next_dirty_area(r->written, offset, r->disk->size,
                                             INT64_MAX, &offset, &bytes);
         offset += bytes) {
        suspect(c, offset, bytes);
    }
    return cp_map_diff(r->store, *r->from, r->to, suspect_blocks, c, errp);
}

static bool read_failed(Comparison *c, int ret, Error **errp)
{
    error_setg_errno(errp, -ret, "cannot read drive '%s', or its checkpoint",
                     c->rewind->disk->name);
    return false;
}

/*
 * Suspect what @blk has above the backing image, if the drive and the
 * checkpoint have the same one, or else all that is not zeros.
 */
static bool suspect_contents(Comparison *c, BlockBackend *blk, Error **errp)
{
    const CpRewind *r = c->rewind;
    BlockDriverState *bs = blk_bs(blk);
    BlockDriverState *shared = r->backing == r->disk->backing ? r->backing
                                                              : NULL;
    int64_t size = bdrv_getlength(bs), bytes;

    for (int64_t at = 0; at < size; at += bytes) {
        int ret = bdrv_block_status_above(bs, shared, at, size - at, &bytes,
                                          NULL, NULL);

        if (ret < 0) {
            return read_failed(c, ret, errp);
        }
        if (shared ? ret & BDRV_BLOCK_ALLOCATED : !(ret & BDRV_BLOCK_ZERO)) {
            suspect(c, at, bytes);
        }
    }
    /* Growing an image adds zeros, whatever its backing image has there. */
    if (shared && size > r->disk->size) {
        suspect(c, r->disk->size, size - r->disk->size);
    }
    return true;
}

static BlockBackend *open_reader(BlockDriverState *bs, Error **errp)
{
    BlockBackend *blk = bs ? cp_disk_reader(bs, errp) : NULL;

    if (blk) {
        blk_set_disable_request_queuing(blk, true);
    }
    return blk;
}

static bool open_readers(Comparison *c, Error **errp)
{
    const CpRewind *r = c->rewind;
    g_autoptr(BlockDriverState) image = cp_image_open(r->store, r->to, NULL,
                                                      r->backing, errp);

    c->wanted = open_reader(image, errp);
    c->present = c->wanted ? open_reader(r->disk->top, errp) : NULL;
    return c->present;
}

/* Past the end there are zeros. */
static int read_padded(BlockBackend *blk, int64_t offset, int64_t bytes,
                       uint8_t *buf)
{
    int64_t inside = CLAMP(bdrv_getlength(blk_bs(blk)) - offset, 0, bytes);

    memset(buf + inside, 0, bytes - inside);
    return inside ? blk_pread(blk, offset, inside, buf, 0) : 0;
}

static bool begin(Comparison *c, Error **errp)
{
    const CpRewind *r = c->rewind;
    uint8_t head[CP_BLOCK_SIZE];
    int ret;

    if (c->begun) {
        return true;
    }
    c->begun = true;
    ret = read_padded(c->wanted, 0, sizeof(head), head);
    return ret < 0 ? read_failed(c, ret, errp)
                   : cp_journal_begin(c->journal, r->disk->name, r->disk->blk,
                                      r->to.size, head, errp);
}

typedef enum Need { NEED_NOTHING, NEED_ZEROS, NEED_DATA } Need;

static Need need_of(const uint8_t *present, const uint8_t *wanted)
{
    if (!memcmp(present, wanted, CP_BLOCK_SIZE)) {
        return NEED_NOTHING;
    }
    return buffer_is_zero(wanted, CP_BLOCK_SIZE) ? NEED_ZEROS : NEED_DATA;
}

static bool compare(Comparison *c, int64_t offset, int64_t bytes, Error **errp)
{
    QEMU_AUTO_VFREE uint8_t *present = blk_blockalign(c->present, bytes);
    QEMU_AUTO_VFREE uint8_t *wanted = blk_blockalign(c->wanted, bytes);
    int ret = read_padded(c->present, offset, bytes, present) ?:
              read_padded(c->wanted, offset, bytes, wanted);

    if (ret < 0) {
        return read_failed(c, ret, errp);
    }
    for (int64_t at = 0, end; at < bytes; at = end) {
        Need need = need_of(present + at, wanted + at);

        end = at + CP_BLOCK_SIZE;
        if (need == NEED_NOTHING) {
            continue;
        }
        if (!begin(c, errp)) {
            return false;
        }
        /* The journal has the first block in any case. */
        if (offset + at == 0) {
            continue;
        }
        while (end < bytes && need_of(present + end, wanted + end) == need) {
            end += CP_BLOCK_SIZE;
        }
        if (!cp_journal_add(c->journal, offset + at,
                            MIN(end, c->rewind->to.size - offset) - at,
                            need == NEED_DATA ? wanted + at : NULL, errp)) {
            return false;
        }
    }
    return true;
}

static int by_start(const void *a, const void *b)
{
    int64_t x = ((const Range *)a)->start, y = ((const Range *)b)->start;

    return (x > y) - (x < y);
}

static bool compare_suspects(Comparison *c, Error **errp)
{
    int64_t size = ROUND_UP(c->rewind->to.size, CP_BLOCK_SIZE);
    int64_t at = 0;

    g_array_sort(c->suspects, by_start);
    FOR_EACH_ELEMENT(const Range, range, c->suspects) {
        int64_t end = MIN(range->end, size);

        for (at = MAX(at, range->start); at < end;
             at = MIN(at + READ_SIZE, end)) {
            if (!compare(c, at, MIN(READ_SIZE, end - at), errp)) {
                return false;
            }
        }
    }
    return c->rewind->to.size == c->rewind->disk->size || begin(c, errp);
}

bool cp_rewind_plan(const CpRewind *rewind, CpJournal *journal, Error **errp)
{
    g_autoptr(GArray) suspects = g_array_new(false, false, sizeof(Range));
    Comparison c = { rewind, journal, .suspects = suspects };
    bool ok;

    if (rewind->from) {
        ok = suspect_changes(&c, errp) &&
             (!suspects->len || open_readers(&c, errp));
    } else {
        ok = open_readers(&c, errp) && suspect_contents(&c, c.present, errp) &&
             suspect_contents(&c, c.wanted, errp);
    }
    ok = ok && compare_suspects(&c, errp);
    blk_unref(c.present);
    blk_unref(c.wanted);
    return ok;
}
