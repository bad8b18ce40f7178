/*
 * A segment that is open for writing
 *
 * Its appender and the commits in flight share it.  The kernel reports a lost
 * write to one sync only, and lets later ones succeed.  So syncs take turns
 * here, and after one has failed, all fail.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/lockable.h"
#include "internal.h"

CpOutput *cp_output_new(CpFile *file, CpFile *direct)
{
    CpOutput *out = g_new0(CpOutput, 1);

    out->file = file;
    out->direct = direct;
    out->users = 1;
    qemu_mutex_init(&out->lock);
    return out;
}

CpOutput *cp_output_ref(CpOutput *out)
{
    if (out) {
        qatomic_inc(&out->users);
    }
    return out;
}

void cp_output_unref(CpOutput *out)
{
    if (out && qatomic_dec_fetch(&out->users) == 0) {
        qemu_mutex_destroy(&out->lock);
        cp_file_close(out->file);
        cp_file_close(out->direct);
        g_free(out);
    }
}

static void note_sync(CpOutput *out, uint32_t end, int result)
{
    out->error = out->error ?: result;
    out->synced = out->error ? out->synced : end;
}

bool cp_output_sync(CpOutput *out, uint32_t end, Error **errp)
{
    QEMU_LOCK_GUARD(&out->lock);
    if (end > out->synced && !out->error) {
        /* This covers what later commits have written by now. */
        uint32_t written = qatomic_load_acquire(&out->written);

        assert(end <= written);
        note_sync(out, written, cp_file_sync(out->file, NULL) ? 0 : -errno);
    }
    return end <= out->synced ||
           cp_file_check_sync(out->file, out->error, errp);
}

bool cp_output_start_sync(CpOutput *out, CpRing *ring, uint32_t least)
{
    /* With no other user, there is no other sync, and no need for the lock. */
    if (qatomic_load_acquire(&out->users) > 1 || out->error ||
        out->written - out->synced < least) {
        return false;
    }
    out->syncing = out->written;
    return cp_ring_start_sync(ring, out->file);
}

bool cp_output_finish_sync(CpOutput *out, CpRing *ring, bool wait)
{
    int result = cp_ring_sync_result(ring, wait);

    if (result <= 0) {
        note_sync(out, out->syncing, result);
    }
    return result <= 0;
}
