/*
 * The catalog: which checkpoints exist
 *
 * Checkpoint N has slot N, so finding it takes one read however many there
 * are.  Extending the file takes an id; filling the slot in commits.  Both
 * happen under a lock.  Readers take it only when a slot looks torn.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sys/file.h>
#include <xxhash.h>
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/cutils.h"
#include "internal.h"

#define SCAN_SLOTS 64

static uint32_t label_hash(const char *label)
{
    return label ? cpu_to_le32(XXH3_64bits(label, strlen(label))) : 0;
}

static CpFile *open_locked(CpStore *store, int flags, int lock, Error **errp)
{
    g_autoptr(CpFile) file = cp_file_open(store, CP_CATALOG_FILE, flags, errp);

    return file && cp_file_lock(file, lock, errp) ? g_steal_pointer(&file)
                                                  : NULL;
}

int64_t cp_catalog_reserve(CpStore *store, Error **errp)
{
    g_autoptr(CpFile) file = open_locked(store, O_RDWR, LOCK_EX, errp);
    int64_t size = file ? cp_file_size(file, errp) : -1;
    int64_t id = DIV_ROUND_UP(size, (int64_t)sizeof(CpSlot));
    CpSlot slot = {};

    if (size < 0 ||
        !cp_file_write(file, &slot, sizeof(slot), id * sizeof(slot), errp)) {
        return CP_NO_ID;
    }
    return id;
}

bool cp_catalog_commit(CpStore *store, const CpManifest *manifest, CpRef ref,
                       Error **errp)
{
    g_autoptr(CpFile) file = open_locked(store, O_RDWR, LOCK_EX, errp);
    CpSlot slot = {
        .type = cpu_to_le32(CP_SLOT_COMMITTED),
        .label_hash = label_hash(manifest->label),
        .id = cpu_to_le64(manifest->id),
        .manifest = cpu_to_le64(ref),
        .stored_bytes = cpu_to_le64(manifest->stored_bytes),
        .write_us = cpu_to_le64(manifest->write_us),
    };

    cp_record_seal(&slot, sizeof(slot));
    return file &&
           cp_file_write(file, &slot, sizeof(slot), manifest->id * sizeof(slot),
                         errp) &&
           cp_file_lock(file, LOCK_UN, errp) && cp_file_sync(file, errp);
}

static bool slot_is_sound(const CpSlot *slot, int64_t id)
{
    return buffer_is_zero(slot, sizeof(*slot)) ||
           (cp_record_intact(slot, sizeof(*slot)) &&
            le64_to_cpu(slot->id) == id);
}

/* Vet a slot that was read without the lock, while a writer may be at it. */
static bool check_slot(CpStore *store, CpSlot *slot, int64_t id, Error **errp)
{
    g_autoptr(CpFile) file = NULL;

    if (slot_is_sound(slot, id)) {
        return true;
    }
    file = open_locked(store, O_RDONLY, LOCK_SH, errp);
    if (!file ||
        !cp_file_read(file, slot, sizeof(*slot), id * sizeof(*slot), errp)) {
        return false;
    }
    if (!slot_is_sound(slot, id)) {
        cp_store_damaged(store, errp, "the catalog's entry for checkpoint %"
                         PRId64 " fails its checksum; load another by its id",
                         id);
        return false;
    }
    return true;
}

static bool slot_is_committed(const CpSlot *slot)
{
    return le32_to_cpu(slot->type) == CP_SLOT_COMMITTED;
}

static CpManifest *read_manifest(CpStore *store, const CpSlot *slot,
                                 Error **errp)
{
    g_autofree uint8_t *buf = g_malloc(CP_CHUNK_MAX);
    ssize_t size = cp_chunk_read(store, le64_to_cpu(slot->manifest), buf,
                                 CP_CHUNK_MAX, errp);
    g_autoptr(CpManifest) manifest = NULL;

    if (size < 0) {
        return NULL;
    }
    manifest = cp_manifest_decode(buf, size);
    if (!manifest || manifest->id != le64_to_cpu(slot->id)) {
        cp_store_damaged(store, errp, "the manifest of checkpoint %" PRIu64
                         " is malformed", le64_to_cpu(slot->id));
        return NULL;
    }
    manifest->stored_bytes = le64_to_cpu(slot->stored_bytes);
    manifest->write_us = le64_to_cpu(slot->write_us);
    return g_steal_pointer(&manifest);
}

/* Returns the number of slots, or -1. */
static int64_t open_catalog(CpStore *store, CpFile **file, Error **errp)
{
    int64_t size;

    *file = cp_file_open(store, CP_CATALOG_FILE, O_RDONLY, errp);
    size = *file ? cp_file_size(*file, errp) : -1;
    return size < 0 ? -1 : size / (int64_t)sizeof(CpSlot);
}

CpManifest *cp_store_get(CpStore *store, int64_t id, Error **errp)
{
    g_autoptr(CpFile) file = NULL;
    int64_t slots = open_catalog(store, &file, errp);
    CpSlot slot;

    if (slots < 0) {
        return NULL;
    }
    if (id < 0 || id >= slots) {
        g_autoptr(CpManifest) newest = cp_store_find(store, NULL, errp);

        if (newest) {
            error_setg(errp, "Store '%s' has no checkpoint %" PRId64 "; its "
                       "newest is %" PRId64, store->path, id, newest->id);
        }
        return NULL;
    }
    if (!cp_file_read(file, &slot, sizeof(slot), id * sizeof(slot), errp) ||
        !check_slot(store, &slot, id, errp)) {
        return NULL;
    }
    if (!slot_is_committed(&slot)) {
        error_setg(errp, "Store '%s' has no checkpoint %" PRId64 ": it failed, "
                   "or is still being written", store->path, id);
        return NULL;
    }
    return read_manifest(store, &slot, errp);
}

CpManifest *cp_store_find(CpStore *store, const char *label, Error **errp)
{
    g_autoptr(CpFile) file = NULL;
    int64_t count = open_catalog(store, &file, errp);
    CpSlot slots[SCAN_SLOTS];

    if (count < 0) {
        return NULL;
    }
    for (int64_t id = count - 1; id >= 0; id--) {
        int i = id % SCAN_SLOTS;
        CpManifest *manifest;

        if ((id == count - 1 || i == SCAN_SLOTS - 1) &&
            !cp_file_read(file, slots, (i + 1) * sizeof(CpSlot),
                          (id - i) * sizeof(CpSlot), errp)) {
            return NULL;
        }
        /* A damaged slot may be the one wanted: an older one will not do. */
        if (!check_slot(store, &slots[i], id, errp)) {
            return NULL;
        }
        if (!slot_is_committed(&slots[i]) ||
            (label && slots[i].label_hash != label_hash(label))) {
            continue;
        }
        manifest = read_manifest(store, &slots[i], errp);
        if (!manifest || !label || !g_strcmp0(manifest->label, label)) {
            return manifest;
        }
        cp_manifest_free(manifest);
    }

    if (label) {
        error_setg(errp, "Store '%s' has no checkpoint labelled '%s'",
                   store->path, label);
    } else {
        error_setg(errp, "Store '%s' has no checkpoints yet", store->path);
    }
    return NULL;
}
