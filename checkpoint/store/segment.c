/*
 * Segments that are open for reading
 *
 * An entry never changes in the file that has it, so the pages of the table
 * that have been read are cached, and a chunk then takes a single read.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bswap.h"
#include "qemu/cutils.h"
#include "qemu/lockable.h"
#include "internal.h"

QEMU_BUILD_BUG_ON(CP_SEGMENT_CHUNKS % CP_PAGE_ENTRIES);

char *cp_segment_name(uint64_t number)
{
    return g_strdup_printf(CP_SEGMENT_DIR "/%08" PRIx64, number);
}

GArray *cp_segments_list(CpStore *store, Error **errp)
{
    g_autoptr(GPtrArray) names = cp_dir_list(store, CP_SEGMENT_DIR, errp);
    GArray *numbers;

    if (!names) {
        return NULL;
    }
    /* Names of equal length sort as their numbers do. */
    g_ptr_array_sort(names, (GCompareFunc)qemu_pstrcmp0);
    numbers = g_array_new(false, false, sizeof(uint32_t));
    for (unsigned i = 0; i < names->len; i++) {
        const char *name = names->pdata[i];
        uint32_t number;

        if (strlen(name) == 8 && strspn(name, "0123456789abcdef") == 8 &&
            qemu_strtoui(name, NULL, 16, &number) == 0 && number) {
            g_array_append_val(numbers, number);
        }
    }
    return numbers;
}

bool cp_segment_write_header(CpFile *file, CpSegmentHeader *header,
                             Error **errp)
{
    memcpy(header->magic, CP_SEGMENT_MAGIC, sizeof(header->magic));
    header->nonce = header->nonce ?: cp_random();
    cp_record_set_check(header, sizeof(*header));
    return cp_file_write(file, header, sizeof(*header), 0, errp);
}

/* The nonce tells this file from any other that has had its name. */
static void enable_cache(CpSegment *segment)
{
    uint64_t name[] = { segment->number, segment->header.nonce };
    CpHash hash = cp_store_hash(segment->store, name, sizeof(name));
    g_autofree char *key = g_strdup_printf("%016" PRIx64 "%016" PRIx64,
                                           hash.high, hash.low);

    segment->file->ops->cache(segment->file->handle, key);
}

static CpSegment *segment_open(CpStore *store, uint64_t number, Error **errp)
{
    g_autofree char *name = cp_segment_name(number);
    g_autoptr(CpFile) file = cp_file_open(store, name, O_RDONLY, errp);
    CpSegmentHeader header;
    CpSegment *segment;

    if (!file ||
        cp_file_read_some(file, &header, sizeof(header), 0, errp) < 0) {
        return NULL;
    }
    segment = g_atomic_rc_box_new0(CpSegment);
    segment->store = store;
    segment->number = number;
    segment->file = g_steal_pointer(&file);
    segment->header = header;
    segment->header_intact = cp_record_intact(&header, sizeof(header)) &&
                             le32_to_cpu(header.number) == number &&
                             le32_to_cpu(header.entries) <= CP_SEGMENT_CHUNKS;
    segment->entries = segment->header_intact ? le32_to_cpu(header.entries)
                                              : CP_SEGMENT_CHUNKS;
    qemu_mutex_init(&segment->lock);
    if (segment->header_intact && segment->file->ops->cache &&
        !store->uncached) {
        enable_cache(segment);
    }
    return segment;
}

static void segment_close(void *opaque)
{
    CpSegment *segment = opaque;

    for (int i = 0; i < ARRAY_SIZE(segment->pages); i++) {
        g_free(segment->pages[i]);
    }
    qemu_mutex_destroy(&segment->lock);
    cp_file_close(segment->file);
}

void cp_segment_put(CpSegment *segment)
{
    if (segment) {
        g_atomic_rc_box_release_full(segment, segment_close);
    }
}

/* The slot that has segment @number, or else the one that is best reused */
static CpSegment **find_slot(CpStore *store, uint64_t number)
{
    CpSegment **slot = store->segments;

    while (slot < &store->segments[CP_OPEN_SEGMENTS - 1] && *slot &&
           (*slot)->number != number) {
        slot++;
    }
    return slot;
}

CpSegment *cp_segment_get(CpStore *store, uint64_t number, Error **errp)
{
    CpSegment **slots = store->segments, **slot, *segment;
    int saved_errno;

    qemu_mutex_lock(&store->lock);
    slot = find_slot(store, number);
    segment = *slot && (*slot)->number == number
              ? g_steal_pointer(slot) : segment_open(store, number, errp);
    saved_errno = errno;
    if (segment) {
        cp_segment_put(*slot);
        memmove(slots + 1, slots, (slot - slots) * sizeof(*slots));
        slots[0] = g_atomic_rc_box_acquire(segment);
    }
    qemu_mutex_unlock(&store->lock);
    errno = saved_errno;
    return segment;
}

void cp_segments_close(CpStore *store)
{
    QEMU_LOCK_GUARD(&store->lock);
    for (int i = 0; i < CP_OPEN_SEGMENTS; i++) {
        g_clear_pointer(&store->segments[i], cp_segment_put);
    }
}

void cp_store_stop_caching(CpStore *store)
{
    store->uncached = true;
    cp_segments_close(store);
}

const CpSegmentHeader *cp_segment_header(CpSegment *segment)
{
    return segment && segment->header_intact ? &segment->header : NULL;
}

static bool read_entries(CpSegment *segment, uint32_t first, uint32_t count,
                         CpChunkEntry *entries, Error **errp)
{
    uint32_t there = MIN(count,
                         segment->entries - MIN(segment->entries, first));

    memset(entries + there, 0, (count - there) * sizeof(*entries));
    return !there ||
           cp_file_read_some(segment->file, entries, there * sizeof(*entries),
                             CP_ENTRY_OFFSET(first), errp) >= 0;
}

/* Others may use the cache meanwhile, since this drops the lock to read. */
static bool read_page(CpSegment *segment, uint32_t index, Error **errp)
{
    g_autofree CpChunkEntry *page = g_new(CpChunkEntry, CP_PAGE_ENTRIES);
    bool ok;

    qemu_mutex_unlock(&segment->lock);
    ok = read_entries(segment, index * CP_PAGE_ENTRIES, CP_PAGE_ENTRIES, page,
                      errp);
    qemu_mutex_lock(&segment->lock);
    if (ok) {
        g_free(segment->pages[index]);
        segment->pages[index] = g_steal_pointer(&page);
    }
    return ok;
}

bool cp_segment_entries(CpSegment *segment, uint32_t first, uint32_t count,
                        CpChunkEntry *entries, Error **errp)
{
    assert(first + count <= CP_SEGMENT_CHUNKS);
    if (count > CP_PAGE_ENTRIES) {
        return read_entries(segment, first, count, entries, errp);
    }

    QEMU_LOCK_GUARD(&segment->lock);
    for (uint32_t i = 0; i < count; i++) {
        CpChunkEntry **page = &segment->pages[(first + i) / CP_PAGE_ENTRIES];
        uint32_t at = (first + i) % CP_PAGE_ENTRIES;

        /* An entry that was not there may have been written since. */
        if ((!*page || (*page)[at].encoding == CP_ENCODING_NONE) &&
            !read_page(segment, page - segment->pages, errp)) {
            return false;
        }
        entries[i] = (*page)[at];
    }
    return true;
}

void cp_segment_distrust(CpSegment *segment, uint32_t ordinal,
                         const CpChunkEntry *entry)
{
    CpStore *store = segment->store;
    CpSegment **last = &store->segments[CP_OPEN_SEGMENTS - 1], **slot;
    CpFile *file = segment->file;

    if (file->ops->forget) {
        file->ops->forget(file->handle, CP_ENTRY_OFFSET(ordinal),
                          sizeof(*entry));
        file->ops->forget(file->handle, le32_to_cpu(entry->offset),
                          le16_to_cpu(entry->size));
    }
    QEMU_LOCK_GUARD(&store->lock);
    slot = find_slot(store, segment->number);
    if (*slot == segment) {
        cp_segment_put(segment);
        memmove(slot, slot + 1, (last - slot) * sizeof(*slot));
        *last = NULL;
    }
}
