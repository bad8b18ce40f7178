/*
 * Locks and pins
 *
 * Each is a byte of one empty file.  So they take no room on a full disk, need
 * no write access if they are shared, and end with their process.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "internal.h"

struct CpPin {
    CpStore *store;
    CpFile *lock;
};

typedef struct Range {
    int64_t first;
    int64_t end;
} Range;

CpFile *cp_lock_transactions(CpStore *store, int type, Error **errp)
{
    /* Without the gate, overlapping transactions could starve a prune. */
    g_autoptr(CpFile) gate = cp_lock(store, F_WRLCK, CP_LOCK_GATE, true, errp);

    return gate ? cp_lock(store, type, CP_LOCK_TRANSACTION, true, errp) : NULL;
}

CpFile *cp_try_lock_transaction(CpStore *store)
{
    g_autoptr(CpFile) gate = cp_lock(store, F_WRLCK, CP_LOCK_GATE, false, NULL);

    return gate ? cp_lock(store, F_RDLCK, CP_LOCK_TRANSACTION, false, NULL)
                : NULL;
}

CpPin *cp_pin_byte(CpStore *store, int type, uint64_t byte, Error **errp)
{
    CpFile *lock = cp_lock(store, type, byte, false, errp);
    CpPin *pin;

    if (!lock) {
        return NULL;
    }
    pin = g_atomic_rc_box_new(CpPin);
    *pin = (CpPin) { cp_store_ref(store), lock };
    return pin;
}

CpPin *cp_pin_new(CpStore *store, int64_t id, Error **errp)
{
    return cp_pin_byte(store, F_RDLCK, CP_LOCK_PINS + id, errp);
}

CpPin *cp_store_announce_writer(CpStore *store)
{
    return cp_pin_byte(store, F_RDLCK, CP_LOCK_WRITERS, NULL);
}

int cp_lock_is_held(CpStore *store, uint64_t byte)
{
    g_autoptr(CpFile) file = cp_file_open(store, CP_LOCK_FILE, O_RDONLY, NULL);
    int64_t found = file && file->ops->find_lock
                    ? file->ops->find_lock(file->handle, byte, 1) : -ENOTSUP;

    if (found >= 0) {
        return 1;
    }
    return found == -ENOENT ? 0 : -1;
}

int cp_store_has_writer(CpStore *store)
{
    return cp_lock_is_held(store, CP_LOCK_WRITERS);
}

bool cp_store_check_no_vm(CpStore *store, Error **errp)
{
    if (cp_store_has_writer(store) > 0) {
        error_setg(errp, "A VM writes its own checkpoints to store '%s', so "
                   "that cannot follow another", store->path);
        return false;
    }
    return true;
}

CpPin *cp_pin_ref(CpPin *pin)
{
    return pin ? g_atomic_rc_box_acquire(pin) : NULL;
}

static void pin_release(void *opaque)
{
    CpPin *pin = opaque;

    cp_file_close(pin->lock);
    cp_store_unref(pin->store);
}

void cp_pin_unref(CpPin *pin)
{
    if (pin) {
        g_atomic_rc_box_release_full(pin, pin_release);
    }
}

GHashTable *cp_pins_find(CpStore *store, Error **errp)
{
    g_autoptr(CpFile) file = cp_file_open(store, CP_LOCK_FILE, O_RDONLY, errp);
    g_autoptr(GHashTable) pins = g_hash_table_new(NULL, NULL);
    g_autoptr(GArray) todo = g_array_new(false, false, sizeof(Range));
    Range range = { 0, CP_ID_LIMIT };

    if (!file) {
        return NULL;
    }
    /* The kernel names any one lock of a range, so look on both its sides. */
    g_array_append_val(todo, range);
    for (unsigned i = 0; i < todo->len; i++) {
        int64_t byte;

        range = g_array_index(todo, Range, i);
        byte = range.first == range.end ? -ENOENT :
               file->ops->find_lock(file->handle, CP_LOCK_PINS + range.first,
                                    range.end - range.first);
        if (byte >= 0) {
            int64_t id = byte - CP_LOCK_PINS;
            Range sides[] = { { range.first, id }, { id + 1, range.end } };

            g_hash_table_add(pins, GSIZE_TO_POINTER(id));
            g_array_append_vals(todo, sides, ARRAY_SIZE(sides));
        } else if (byte != -ENOENT) {
            error_setg_errno(errp, -byte, "Cannot test the locks on '%s'",
                             file->path);
            return NULL;
        }
    }
    return g_steal_pointer(&pins);
}
