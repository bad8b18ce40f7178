/*
 * The catalog: which checkpoints exist
 *
 * Checkpoint N has slot N, so finding it takes one read however many there
 * are.  Slots change under a lock.  Readers take it only when one looks torn.
 *
 * The lock is on another file, so NFS does nothing for the catalog as it is
 * taken or released.  Hence the catalog is opened once the lock is held, which
 * drops what this host has cached, and is flushed before the lock goes.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/cutils.h"
#include "internal.h"

/* A scan starts small, since it often ends at once. */
#define SCAN_FIRST 16
#define SCAN_MOST 16384

/* A catalog that is being changed. */
typedef struct Edit {
    CpFile *lock;
    CpFile *file;
} Edit;

static void edit_end(Edit *edit)
{
    cp_file_close(edit->file);
    cp_file_close(edit->lock);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Edit, edit_end)

static bool edit_begin(CpStore *store, Edit *edit, Error **errp)
{
    edit->lock = cp_lock(store, F_WRLCK, CP_LOCK_CATALOG, true, errp);
    if (edit->lock && cp_store_check_present(store, NULL, errp)) {
        edit->file = cp_file_open(store, CP_CATALOG_FILE, O_RDWR, errp);
    }
    return edit->file;
}

/* Between the disk's byte order and the host's, either way. */
static void swap_bytes(CpSlot *slot)
{
    le16_to_cpus(&slot->type);
    le16_to_cpus(&slot->flags);
    le32_to_cpus(&slot->uid);
    le64_to_cpus(&slot->id);
    le64_to_cpus(&slot->parent);
    le64_to_cpus(&slot->label_hash);
    le64_to_cpus(&slot->manifest);
    le64_to_cpus(&slot->stored_bytes);
    le64_to_cpus(&slot->write_us);
}

static void decode(CpStore *store, CpSlot *slot, int64_t id)
{
    bool unused = buffer_is_zero(slot, sizeof(*slot));
    bool intact = !unused && slot->check == cp_slot_check(store, slot);

    swap_bytes(slot);
    if (!intact || slot->id != id || slot->type < CP_SLOT_TAKEN ||
        slot->type > CP_SLOT_DROPPED) {
        *slot = (CpSlot) {
            .type = unused ? CP_SLOT_UNUSED : CP_SLOT_DAMAGED,
            .id = id,
            .parent = CP_NO_ID,
        };
    }
}

static bool read_slot(CpStore *store, CpFile *file, int64_t id, CpSlot *slot,
                      Error **errp)
{
    if (cp_file_read_some(file, slot, sizeof(*slot), id * sizeof(*slot),
                          errp) < 0) {
        return false;
    }
    decode(store, slot, id);
    return true;
}

static bool write_slot(CpStore *store, CpFile *file, CpSlot slot, Error **errp)
{
    uint64_t offset = slot.id * sizeof(slot);

    swap_bytes(&slot);
    slot.check = cp_slot_check(store, &slot);
    return cp_file_write(file, &slot, sizeof(slot), offset, errp);
}

/* A slot may look damaged only because a writer was changing it. */
static bool reread_damaged(CpStore *store, CpSlot *slot, Error **errp)
{
    g_autoptr(CpFile) lock = NULL;
    g_autoptr(CpFile) file = NULL;

    if (slot->type != CP_SLOT_DAMAGED) {
        return true;
    }
    if (store->fs->ops->lock) {
        lock = cp_lock(store, F_RDLCK, CP_LOCK_CATALOG, true, NULL);
    }
    file = cp_file_open(store, CP_CATALOG_FILE, O_RDONLY, errp);
    return file && read_slot(store, file, slot->id, slot, errp);
}

/* The number of slots, one that is cut short included, or -1. */
static int64_t count_slots(CpStore *store, CpFile *file, Error **errp)
{
    int64_t size = cp_file_size(file, errp);

    if (size > CP_ID_LIMIT * (int64_t)sizeof(CpSlot)) {
        cp_store_damaged(store, errp, "its catalog is longer than the %lld "
                         "checkpoints that a store can have; each still loads "
                         "by its id", CP_ID_LIMIT);
        return -1;
    }
    return size < 0 ? -1 : DIV_ROUND_UP(size, (int64_t)sizeof(CpSlot));
}

bool cp_catalog_check_length(CpStore *store, int64_t *first, int64_t *end,
                             Error **errp)
{
    g_autoptr(GArray) numbers = store->fs->ops->list_dir
                                ? cp_segments_list(store, NULL) : NULL;
    g_autoptr(CpFile) file = NULL;
    uint64_t slots = 0;

    for (unsigned i = 0; numbers && i < numbers->len; i++) {
        g_autoptr(CpSegment) segment =
            cp_segment_get(store, g_array_index(numbers, uint32_t, i), NULL);

        if (cp_segment_header(segment)) {
            slots = MAX(slots, le64_to_cpu(cp_segment_header(segment)->slots));
        }
    }
    /* Measure the catalog last: writers extend it before updating a header. */
    file = slots ? cp_file_open(store, CP_CATALOG_FILE, O_RDONLY, NULL) : NULL;
    *first = file ? count_slots(store, file, NULL) : -1;
    *end = MIN(slots, CP_ID_LIMIT);
    if (*first >= 0 && *first < *end) {
        cp_store_damaged(store, errp, "its catalog is cut short, and has lost "
                         "checkpoints %" PRId64 " to %" PRId64, *first,
                         *end - 1);
        return false;
    }
    return true;
}

bool cp_catalog_get(CpStore *store, int64_t id, CpSlot *slot, Error **errp)
{
    g_autoptr(CpFile) file = cp_file_open(store, CP_CATALOG_FILE, O_RDONLY,
                                          errp);

    if (id < 0 || id >= CP_ID_LIMIT) {
        *slot = (CpSlot) { .type = CP_SLOT_UNUSED };
        return file;
    }
    return file && read_slot(store, file, id, slot, errp) &&
           reread_damaged(store, slot, errp);
}

ssize_t cp_catalog_read(CpStore *store, int64_t first, size_t count,
                        CpSlot *slots, Error **errp)
{
    g_autoptr(CpFile) file = cp_file_open(store, CP_CATALOG_FILE, O_RDONLY,
                                          errp);
    ssize_t size = file ? cp_file_read_some(file, slots, count * sizeof(*slots),
                                            first * sizeof(*slots), errp) : -1;

    for (size_t i = 0; size >= 0 && i < count; i++) {
        decode(store, &slots[i], first + i);
        if (!reread_damaged(store, &slots[i], errp)) {
            return -1;
        }
    }
    return size < 0 ? -1 : DIV_ROUND_UP(size, sizeof(*slots));
}

bool cp_store_was_pruned(CpStore *store, int64_t id)
{
    CpSlot slot;

    return cp_catalog_get(store, id, &slot, NULL) &&
           slot.type == CP_SLOT_DROPPED;
}

static int64_t scan(CpStore *store, CpFile *file, int64_t lowest,
                    bool newest_first, CpSlotFunc *fn, void *opaque,
                    Error **errp)
{
    int64_t count = file ? count_slots(store, file, errp) : -1;
    int64_t n;

    for (int64_t done = 0; lowest + done < count; done += n) {
        g_autofree CpSlot *slots = NULL;
        int64_t first;

        n = MIN(count - lowest - done, MIN(SCAN_FIRST + 4 * done, SCAN_MOST));
        first = newest_first ? count - done - n : lowest + done;
        /* A gap in the ids, or a wrong length, can make gigabytes of hole. */
        if (n == SCAN_MOST && file->ops->is_hole &&
            file->ops->is_hole(file->handle, first * sizeof(CpSlot),
                               n * sizeof(CpSlot))) {
            continue;
        }
        slots = g_new(CpSlot, n);
        if (cp_file_read_some(file, slots, n * sizeof(CpSlot),
                              first * sizeof(CpSlot), errp) < 0) {
            return -1;
        }
        if (buffer_is_zero(slots, n * sizeof(CpSlot))) {
            continue;
        }
        for (int64_t i = 0; i < n; i++) {
            CpSlot *slot = &slots[newest_first ? n - 1 - i : i];

            decode(store, slot, first + (slot - slots));
            if (!reread_damaged(store, slot, errp)) {
                return -1;
            }
            if (slot->type != CP_SLOT_UNUSED && !fn(opaque, slot)) {
                return count;
            }
        }
    }
    return count;
}

int64_t cp_catalog_scan(CpStore *store, bool newest_first, CpSlotFunc *fn,
                        void *opaque, Error **errp)
{
    g_autoptr(CpFile) file = cp_file_open(store, CP_CATALOG_FILE, O_RDONLY,
                                          errp);

    return scan(store, file, 0, newest_first, fn, opaque, errp);
}

int64_t cp_catalog_scan_some(CpStore *store, GArray *ids, int64_t first,
                             CpSlotFunc *fn, void *opaque, Error **errp)
{
    g_autoptr(CpFile) file = cp_file_open(store, CP_CATALOG_FILE, O_RDONLY,
                                          errp);

    for (unsigned i = 0; file && ids && i < ids->len; i++) {
        CpSlot slot;

        if (!read_slot(store, file, g_array_index(ids, int64_t, i), &slot,
                       errp) || !reread_damaged(store, &slot, errp)) {
            return -1;
        }
        if (slot.type != CP_SLOT_UNUSED && !fn(opaque, &slot)) {
            return count_slots(store, file, errp);
        }
    }
    return scan(store, file, first, false, fn, opaque, errp);
}

int64_t cp_catalog_take_id(CpStore *store, int64_t least, Error **errp)
{
    g_auto(Edit) edit = {};
    int64_t count = edit_begin(store, &edit, errp)
                    ? count_slots(store, edit.file, errp) : -1;
    CpSlot slot = { .type = CP_SLOT_TAKEN, .id = MAX(count, least) };

    if (count < 0) {
        return CP_NO_ID;
    }
    if (slot.id >= CP_ID_LIMIT) {
        error_setg(errp, "Store '%s' has used all its %lld ids; start a new "
                   "one", store->path, CP_ID_LIMIT);
        return CP_NO_ID;
    }
    return write_slot(store, edit.file, slot, errp) &&
           cp_file_flush(edit.file, errp) ? slot.id : CP_NO_ID;
}

/* A copy may take an unused or damaged slot, or its own dropped one. */
static bool check_free(CpStore *store, CpFile *file, const CpManifest *manifest,
                       Error **errp)
{
    g_autoptr(GHashTable) pins = NULL;
    CpSlot old;

    if (!read_slot(store, file, manifest->id, &old, errp)) {
        return false;
    }
    if (old.type == CP_SLOT_UNUSED) {
        return true;
    }
    if (old.type != CP_SLOT_DAMAGED &&
        (old.type != CP_SLOT_DROPPED ||
         (old.uid && old.uid != manifest->uid))) {
        error_setg(errp, "Store '%s' has given id %" PRId64 " to another "
                   "checkpoint", store->path, manifest->id);
        return false;
    }
    pins = cp_pins_find(store, errp);
    if (pins && g_hash_table_contains(pins, GSIZE_TO_POINTER(manifest->id))) {
        error_setg(errp, "Store '%s' still has checkpoint %" PRId64 " in use, "
                   "from before it was pruned; end that VM first", store->path,
                   manifest->id);
        return false;
    }
    return pins;
}

static CpSlot slot_of(CpStore *store, const CpCommit *commit)
{
    const CpManifest *manifest = commit->manifest;

    return (CpSlot) {
        .type = CP_SLOT_COMMITTED,
        .flags = (manifest->standalone ? CP_SLOT_STANDALONE : 0) |
                 (commit->followed ? CP_SLOT_FOLLOWED : 0),
        .uid = manifest->uid,
        .id = manifest->id,
        .parent = manifest->parent,
        .label_hash = cp_label_hash(store, manifest->label),
        .manifest = commit->ref,
        .stored_bytes = manifest->stored_bytes,
        .write_us = manifest->write_us,
    };
}

/*
 * After a failed sync the slot is visible, but may never reach the disk.  Mark
 * it as dropped, and not as unused, since a reader may have pinned it already.
 */
static void withdraw(CpStore *store, CpSlot slot)
{
    g_auto(Edit) edit = {};

    slot.type = CP_SLOT_DROPPED;
    slot.label_hash = slot.stored_bytes = 0;
    if (edit_begin(store, &edit, NULL)) {
        write_slot(store, edit.file, slot, NULL);
    }
}

static bool pin_and_write(CpStore *store, CpFile *file, const CpCommit *commit,
                          Error **errp)
{
    CpManifest *manifest = commit->manifest;

    if (commit->copy && !check_free(store, file, manifest, errp)) {
        return false;
    }
    cp_settled_note_commit(store, manifest->id);
    cp_pin_unref(manifest->pin);
    manifest->pin = cp_pin_new(store, manifest->id, errp);
    if (manifest->pin &&
        !write_slot(store, file, slot_of(store, commit), errp)) {
        g_clear_pointer(&manifest->pin, cp_pin_unref);
    }
    return manifest->pin;
}

bool cp_catalog_commit(CpStore *store, CpCommit *const *commits, size_t count,
                       Error **errp)
{
    g_auto(Edit) edit = {};
    size_t written = 0;
    bool ok;

    if (!edit_begin(store, &edit, errp)) {
        return false;
    }
    while (written < count &&
           pin_and_write(store, edit.file, commits[written], errp)) {
        written++;
    }
    ok = written == count && cp_file_flush(edit.file, errp);
    g_clear_pointer(&edit.lock, cp_file_close);
    if (ok && cp_file_sync(edit.file, errp)) {
        return true;
    }
    while (written--) {
        withdraw(store, slot_of(store, commits[written]));
        g_clear_pointer(&commits[written]->manifest->pin, cp_pin_unref);
    }
    return false;
}

static bool drop(CpStore *store, CpFile *file, int64_t id, Error **errp)
{
    CpSlot slot;

    if (!read_slot(store, file, id, &slot, errp)) {
        return false;
    }
    if (slot.type == CP_SLOT_UNUSED || slot.type == CP_SLOT_TAKEN) {
        return true;
    }
    slot.type = CP_SLOT_DROPPED;
    if (write_slot(store, file, slot, NULL)) {
        return true;
    }
    /* On a copy-on-write file system, even overwriting takes room. */
    if (cp_errno_is_full(errno)) {
        cp_store_set_reserve(store, false);
    }
    return write_slot(store, file, slot, errp);
}

bool cp_store_drop(CpStore *store, const int64_t *ids, size_t count,
                   Error **errp)
{
    g_auto(Edit) edit = {};

    if (!cp_store_check_writable(store, errp) ||
        !edit_begin(store, &edit, errp)) {
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        if (ids[i] >= 0 && ids[i] < CP_ID_LIMIT &&
            !drop(store, edit.file, ids[i], errp)) {
            return false;
        }
    }
    return cp_file_flush(edit.file, errp);
}

bool cp_catalog_sync(CpStore *store, Error **errp)
{
    g_autoptr(CpFile) file = cp_file_open(store, CP_CATALOG_FILE, O_RDWR, errp);

    return file && cp_file_sync(file, errp);
}

bool cp_catalog_set_parent(CpStore *store, int64_t id, int64_t ancestor)
{
    g_auto(Edit) edit = {};
    CpSlot slot;

    if (!edit_begin(store, &edit, NULL) ||
        !read_slot(store, edit.file, id, &slot, NULL)) {
        return false;
    }
    slot.parent = ancestor;
    return write_slot(store, edit.file, slot, NULL);
}

void cp_catalog_erase(CpStore *store, int64_t id)
{
    uint64_t offset = id * sizeof(CpSlot);
    uint64_t start = ROUND_DOWN(offset, CP_BLOCK_SIZE);
    uint8_t around[CP_BLOCK_SIZE];
    g_auto(Edit) edit = {};

    if (edit_begin(store, &edit, NULL) &&
        cp_file_write(edit.file, &(CpSlot) {}, sizeof(CpSlot), offset, NULL) &&
        cp_file_read_some(edit.file, around, sizeof(around), start,
                          NULL) == sizeof(around) &&
        buffer_is_zero(around, sizeof(around))) {
        edit.file->ops->punch(edit.file->handle, start, sizeof(around));
    }
}

/* A VM announces itself before it takes an id, which needs the lock. */
static bool edit_without_vm(CpStore *store, Edit *edit, Error **errp)
{
    return edit_begin(store, edit, errp) && cp_store_check_no_vm(store, errp);
}

bool cp_catalog_note_uncopied(CpStore *store, const CpSlot *slots, size_t count,
                              Error **errp)
{
    g_auto(Edit) edit = {};

    if (!edit_without_vm(store, &edit, errp)) {
        return false;
    }
    for (const CpSlot *theirs = slots; theirs < slots + count; theirs++) {
        CpSlot old, slot = {
            .type = CP_SLOT_DROPPED,
            .uid = theirs->uid,
            .id = theirs->id,
            .parent = theirs->parent,
            .manifest = CP_NOT_COPIED,
        };

        if (!read_slot(store, edit.file, slot.id, &old, errp) ||
            (old.type == CP_SLOT_UNUSED &&
             !write_slot(store, edit.file, slot, errp))) {
            return false;
        }
    }
    return cp_file_flush(edit.file, errp);
}

static gboolean is_from(void *id, void *unused, void *first)
{
    return GPOINTER_TO_SIZE(id) >= *(int64_t *)first;
}

bool cp_catalog_clear(CpStore *store, int64_t first, int64_t end, Error **errp)
{
    g_auto(Edit) edit = {};
    g_autoptr(GHashTable) pins = edit_without_vm(store, &edit, errp)
                                 ? cp_pins_find(store, errp) : NULL;
    g_autoptr(GHashTable) holds = pins ? cp_holds_find(store, errp) : NULL;

    if (!holds) {
        return false;
    }
    if (g_hash_table_find(pins, is_from, &first) ||
        g_hash_table_find(holds, is_from, &first)) {
        error_setg(errp, "Store '%s' has a VM or an overlay on one of its own "
                   "checkpoints from %" PRId64 " on; end that VM, or export "
                   "and delete that overlay", store->path, first);
        return false;
    }
    /* Newest first, so that none outlasts its parent if this is cut short. */
    for (int64_t id = end - 1; id >= first; id--) {
        if (!cp_file_write(edit.file, &(CpSlot) {}, sizeof(CpSlot),
                           id * sizeof(CpSlot), errp)) {
            return false;
        }
    }
    cp_settled_forget(store);
    return cp_file_sync(edit.file, errp);
}
