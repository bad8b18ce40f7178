/*
 * Taking the chunks that nobody needs out of the segments
 *
 * References name ordinals, not offsets, so a segment is rewritten alone and
 * renamed over the old one.  Either file serves any reader of a live chunk.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/cutils.h"
#include "qemu/units.h"
#include "internal.h"

#define NEW_SEGMENT CP_SEGMENT_DIR "/segment" CP_NEW_SUFFIX
#define BUFFER_SIZE (1 * MiB)
#define DISK_BLOCK 4096

/* A segment that is worth rewriting. */
typedef struct Victim {
    uint32_t number;
    uint64_t live_bytes;
    uint64_t dead_bytes;
} Victim;

typedef struct Sweep {
    CpMarks *marks;
    uint64_t slots; /* the highest @slots of any segment's header */

    /* The segment at hand, with only its live entries */
    CpSegment *segment;
    uint32_t length; /* of @entries, up to the last live one */
    CpChunkEntry entries[CP_SEGMENT_CHUNKS];

    uint8_t in[BUFFER_SIZE];
    uint8_t out[BUFFER_SIZE];
} Sweep;

static bool load_segment(Sweep *s, uint32_t number, Error **errp)
{
    cp_segment_put(s->segment);
    cp_segments_close(s->marks->store);
    s->segment = cp_segment_get(s->marks->store, number, errp);
    s->length = cp_chunk_set_end(s->marks->live, number);
    if (!s->segment ||
        !cp_segment_entries(s->segment, 0, s->length, s->entries, errp)) {
        return false;
    }
    for (uint32_t i = 0; i < s->length; i++) {
        if (!cp_chunk_set_has(s->marks->live, cp_ref(number, i))) {
            s->entries[i] = (CpChunkEntry) {};
        }
    }
    return true;
}

static uint64_t end_of(const CpChunkEntry *entry)
{
    return (uint64_t)le32_to_cpu(entry->offset) + le16_to_cpu(entry->size);
}

/* A damaged segment counts no dead bytes, as a rewrite might lose more. */
static bool measure(Sweep *s, Victim *v, Error **errp)
{
    const CpSegmentHeader *header = cp_segment_header(s->segment);
    int64_t size = cp_file_size(s->segment->file, errp);
    uint64_t start = CP_ENTRY_OFFSET(header ? le32_to_cpu(header->entries) : 0);
    uint64_t end = start;
    bool sound = true;

    if (size < 0) {
        return false;
    }
    for (uint32_t i = 0; i < s->length; i++) {
        const CpChunkEntry *entry = &s->entries[i];

        if (cp_chunk_set_has(s->marks->live, cp_ref(v->number, i))) {
            sound &= le32_to_cpu(entry->offset) >= end;
            end = end_of(entry);
            v->live_bytes += le16_to_cpu(entry->size);
        }
    }
    if (sound && end <= size) {
        v->dead_bytes = size - start - v->live_bytes;
    }
    s->slots = MAX(s->slots, header ? le64_to_cpu(header->slots) : 0);
    return true;
}

/* Pack the live chunks from @offset on, and update their entries. */
static bool copy_data(Sweep *s, CpFile *to, uint64_t offset, Error **errp)
{
    uint64_t in_start = 0, in_end = 0;
    size_t filled = 0;

    for (uint32_t i = 0; i < s->length; i++) {
        CpChunkEntry *entry = &s->entries[i];
        size_t size = le16_to_cpu(entry->size);

        if (!size) {
            continue;
        }
        if (le32_to_cpu(entry->offset) < in_start || end_of(entry) > in_end) {
            in_start = le32_to_cpu(entry->offset);
            in_end = in_start + BUFFER_SIZE;
            if (cp_file_read_some(s->segment->file, s->in, BUFFER_SIZE,
                                  in_start, errp) < 0) {
                return false;
            }
        }
        if (filled + size > BUFFER_SIZE) {
            if (!cp_file_write(to, s->out, filled, offset, errp)) {
                return false;
            }
            offset += filled;
            filled = 0;
        }
        memcpy(s->out + filled, s->in + (le32_to_cpu(entry->offset) - in_start),
               size);
        entry->offset = cpu_to_le32(offset + filled);
        filled += size;
    }
    return cp_file_write(to, s->out, filled, offset, errp);
}

/* Disk blocks that would hold no entry stay holes. */
static bool write_table(Sweep *s, CpFile *to, Error **errp)
{
    uint64_t start = CP_ENTRY_OFFSET(0), end = CP_ENTRY_OFFSET(s->length);
    size_t size;

    for (uint64_t at = start; at < end; at += size) {
        const void *piece = (void *)s->entries + (at - start);

        size = MIN(end - at, DISK_BLOCK - at % DISK_BLOCK);
        if (!buffer_is_zero(piece, size) &&
            !cp_file_write(to, piece, size, at, errp)) {
            return false;
        }
    }
    return true;
}

/* Returns 0 or -errno. */
static int rewrite(Sweep *s, uint32_t number, Error **errp)
{
    CpStore *store = s->marks->store;
    g_autoptr(CpFile) file = NULL;
    CpSegmentHeader header;
    int ret;

    if (!load_segment(s, number, errp)) {
        return -EIO;
    }
    header = (CpSegmentHeader) {
        .number = cpu_to_le32(number),
        .entries = cpu_to_le32(s->length),
        .durable = cpu_to_le32(s->length),
        .slots = cpu_to_le64(s->slots),
    };
    file = cp_file_open(store, NEW_SEGMENT, O_WRONLY | O_CREAT | O_TRUNC, errp);
    if (file && copy_data(s, file, CP_ENTRY_OFFSET(s->length), errp) &&
        write_table(s, file, errp) &&
        cp_segment_write_header(file, &header, errp) &&
        cp_file_sync(file, errp) &&
        cp_dir_rename(store, NEW_SEGMENT, s->segment->file->name, errp)) {
        return 0;
    }
    ret = -errno;
    cp_dir_remove(store, NEW_SEGMENT, NULL);
    return ret;
}

/* Free what can be freed in place, to make room for the rewrites. */
static void punch(Sweep *s, uint32_t number)
{
    g_autofree char *name = cp_segment_name(number);
    g_autoptr(CpFile) file = cp_file_open(s->marks->store, name, O_WRONLY,
                                          NULL);
    int64_t size = file ? cp_file_size(file, NULL) : -1;
    uint64_t from;

    if (size < 0 || !load_segment(s, number, NULL)) {
        return;
    }
    from = CP_ENTRY_OFFSET(s->length);
    for (uint32_t i = 0; i <= s->length; i++) {
        const CpChunkEntry *entry = i < s->length ? &s->entries[i] : NULL;
        uint64_t start = ROUND_UP(from, DISK_BLOCK);
        uint64_t end = entry ? le32_to_cpu(entry->offset) & -DISK_BLOCK
                             : ROUND_UP(size, DISK_BLOCK);

        if (start < end) {
            file->ops->punch(file->handle, start, end - start);
        }
        from = entry ? MAX(from, end_of(entry)) : from;
    }
}

/* Remove the segments that hold nothing, and list those to rewrite. */
static bool choose(Sweep *s, CpCollection *c, GArray *victims, Error **errp)
{
    GArray *segments = s->marks->segments;

    for (unsigned i = 0; i < segments->len; i++) {
        Victim v = { g_array_index(segments, uint32_t, i) };

        if (!load_segment(s, v.number, errp) || !measure(s, &v, errp)) {
            return false;
        }
        c->live_bytes += v.live_bytes;
        /* The last stays, or a later writer might use its number again. */
        if (!s->length && i + 1 < segments->len) {
            if (!cp_dir_remove(s->marks->store, s->segment->file->name, errp)) {
                return false;
            }
        } else if (v.dead_bytes >
                   (v.live_bytes + v.dead_bytes) / 100.0 * c->slack_percent) {
            g_array_append_val(victims, v);
        }
    }
    return true;
}

static int smallest_first(const void *a, const void *b)
{
    const Victim *x = a, *y = b;

    return (x->live_bytes > y->live_bytes) - (x->live_bytes < y->live_bytes);
}

/* On a full disk, each rewrite makes room for the next. */
static bool rewrite_all(Sweep *s, CpCollection *c, GArray *victims,
                        Error **errp)
{
    bool punched = false;

    g_array_sort(victims, smallest_first);
    for (unsigned i = 0; i < victims->len; i++) {
        const Victim *v = &g_array_index(victims, Victim, i);
        Error *err = NULL;
        int ret = rewrite(s, v->number, &err);

        if (cp_errno_is_full(-ret) && !punched) {
            g_clear_pointer(&err, error_free);
            cp_store_set_reserve(s->marks->store, false);
            for (unsigned j = i; j < victims->len; j++) {
                punch(s, g_array_index(victims, Victim, j).number);
            }
            punched = true;
            ret = rewrite(s, v->number, &err);
        }
        if (cp_errno_is_full(-ret)) {
            error_free(err);
            c->stuck_segments++;
        } else if (ret < 0) {
            error_propagate(errp, err);
            return false;
        }
        if (c->progress) {
            c->progress("Rewriting segments", i + 1, victims->len);
        }
    }
    return true;
}

bool cp_sweep(CpMarks *marks, CpCollection *collection, Error **errp)
{
    g_autofree Sweep *s = g_new0(Sweep, 1);
    g_autoptr(GArray) victims = g_array_new(false, false, sizeof(Victim));
    bool ok;

    s->marks = marks;
    cp_dir_remove(marks->store, NEW_SEGMENT, NULL);
    ok = choose(s, collection, victims, errp) &&
         rewrite_all(s, collection, victims, errp) &&
         cp_dir_sync(marks->store, CP_SEGMENT_DIR, errp);
    cp_segment_put(s->segment);
    cp_segments_close(marks->store);
    return ok;
}
