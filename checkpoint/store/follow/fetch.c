/*
 * Reading many chunks, of which any may be gone
 *
 * The link is what a follower lacks most, so it reads just the ranges that it
 * needs, and joins only those that are close.  A prune may replace a segment
 * between the reading of its entries and of its data.  The hashes show that,
 * and the entries are then read anew.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/units.h"
#include "internal.h"

/* Reading this many unwanted bytes costs about as much as another request. */
#define GAP_MAX (8 * KiB)
#define READ_MAX (1 * MiB)
#define ATTEMPTS 3

/* Those of the wanted chunks that are in one segment */
typedef struct Group {
    CpWanted *first;
    CpWanted *end;
} Group;

static int compare_wanted(const void *a, const void *b)
{
    const CpWanted *x = a, *y = b;

    return (x->ref > y->ref) - (x->ref < y->ref) ?: x->height - y->height;
}

void cp_wanted_sort(GArray *wanted)
{
    CpWanted *all = (CpWanted *)wanted->data;
    unsigned count = 0;

    g_array_sort(wanted, compare_wanted);
    for (unsigned i = 0; i < wanted->len; i++) {
        if (!count || compare_wanted(&all[count - 1], &all[i])) {
            all[count++] = all[i];
        }
    }
    g_array_set_size(wanted, count);
}

/* @group starts as zeros.  Returns false after the last. */
static bool next_group(GArray *wanted, Group *group)
{
    CpWanted *end = (CpWanted *)wanted->data + wanted->len;

    group->first = group->end = group->end ?: (CpWanted *)wanted->data;
    while (group->end < end && cp_ref_segment(group->end->ref) ==
                               cp_ref_segment(group->first->ref)) {
        group->end++;
    }
    return group->first < end;
}

/*
 * After a failed read.  A segment that a prune has removed, or on NFS replaced,
 * is no error.
 */
static bool is_gone(Error *err, Error **errp)
{
    if (errno == ENOENT || errno == ESTALE) {
        error_free(err);
        return true;
    }
    error_propagate(errp, err);
    return false;
}

/* Sets errno. */
static bool read_entries(CpFetch *fetch, Group group, Error **errp)
{
    g_autoptr(CpSegment) segment =
        cp_segment_get(fetch->store, cp_ref_segment(group.first->ref), errp);
    CpWanted *end;

    for (CpWanted *w = group.first; segment && w < group.end; w = end) {
        g_autofree CpChunkEntry *entries = NULL;
        CpRef first = w->ref;
        size_t count;

        end = w + 1;
        while (end < group.end &&
               (end->ref - end[-1].ref) * sizeof(*entries) <= GAP_MAX) {
            end++;
        }
        count = end[-1].ref - first + 1;
        entries = g_new(CpChunkEntry, count);
        if (!cp_segment_entries(segment, cp_ref_ordinal(first), count, entries,
                                errp)) {
            return false;
        }
        fetch->bytes += count * sizeof(*entries);
        for (; w < end; w++) {
            const CpChunkEntry *entry = &entries[w->ref - first];

            w->entry = cp_entry_is_sound(entry, w->height ? 0 : CP_DEPTH_MAX)
                       ? *entry : (CpChunkEntry) {};
        }
    }
    return segment;
}

bool cp_fetch_entries(CpFetch *fetch, GArray *wanted, Error **errp)
{
    for (Group group = {}; next_group(wanted, &group);) {
        Error *err = NULL;

        if (!read_entries(fetch, group, &err) && !is_gone(err, errp)) {
            return false;
        }
    }
    return true;
}

static bool is_due(const CpWanted *w)
{
    return !w->done && w->entry.encoding;
}

static uint64_t start_of(const CpWanted *w)
{
    return le32_to_cpu(w->entry.offset);
}

static uint64_t end_of(const CpWanted *w)
{
    return start_of(w) + le16_to_cpu(w->entry.size);
}

/* The last chunk that the read of @group's first can take in */
static CpWanted *last_of_run(Group group)
{
    CpWanted *last = group.first;

    for (CpWanted *w = last + 1; w < group.end; w++) {
        if (!is_due(w)) {
            continue;
        }
        if (start_of(w) < end_of(last) ||
            start_of(w) > end_of(last) + GAP_MAX ||
            end_of(w) > start_of(group.first) + READ_MAX) {
            break;
        }
        last = w;
    }
    return last;
}

/*
 * Advances @group past what it has dealt with.  Gives CP_TAKE_GARBLED, with an
 * error and errno, also if a read fails.
 */
static CpTaken read_data(CpFetch *fetch, Group *group, CpTakeFunc *take,
                         uint8_t *buf, Error **errp)
{
    g_autoptr(CpSegment) segment = NULL;
    CpWanted *last = NULL;
    uint64_t start = 0;

    for (; group->first < group->end; group->first++) {
        CpWanted *w = group->first;
        CpEncoded chunk;
        CpTaken taken;

        if (!is_due(w)) {
            continue;
        }
        if (!last || w > last) {
            last = last_of_run(*group);
            start = start_of(w);
            segment = segment ?: cp_segment_get(fetch->store,
                                                cp_ref_segment(w->ref), errp);
            if (!segment || cp_file_read_some(segment->file, buf,
                                              end_of(last) - start, start,
                                              errp) < 0) {
                return CP_TAKE_GARBLED;
            }
            fetch->bytes += end_of(last) - start;
        }
        chunk = cp_chunk_unseal(fetch->store, w->ref, w->entry,
                                buf + (start_of(w) - start));
        taken = take(fetch->opaque, w, &chunk);
        w->done = taken == CP_TAKEN;
        if (taken == CP_TAKE_GARBLED || taken == CP_TAKE_NO_MORE) {
            return taken;
        }
    }
    return CP_TAKEN;
}

bool cp_fetch_chunks(CpFetch *fetch, GArray *wanted, CpTakeFunc *take,
                     Error **errp)
{
    g_autofree uint8_t *buf = g_malloc(wanted->len ? READ_MAX : 0);

    for (Group group = {}; next_group(wanted, &group);) {
        Group left = group;

        for (int i = 0; i < ATTEMPTS && left.first < left.end; i++) {
            Error *err = NULL;
            CpTaken taken = i && !read_entries(fetch, left, &err)
                            ? CP_TAKE_GARBLED
                            : read_data(fetch, &left, take, buf, &err);

            if (taken == CP_TAKE_NO_MORE || (err && !is_gone(err, errp))) {
                return false;
            }
            if (taken == CP_TAKE_GARBLED) {
                cp_segments_close(fetch->store);
            }
        }
    }
    return true;
}
