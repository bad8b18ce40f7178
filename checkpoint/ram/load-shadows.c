/*
 * Dropping KVM's shadow page tables in a load, if it outdates them
 *
 * target/i386/kvm-shadow.c says why.  A drop takes as long as writing a
 * thousand pages.  No vCPU runs until the load ends, so none makes a new table,
 * and the drop may come before the pages are written as well as after.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/worker.h"
#include "exec/ram_addr.h"
#include "hw/virtio/vhost.h"
#include "qapi/error.h"
#include "load.h"

/* KVM sees no device's writes, so its shadow page tables may be out of date. */
static bool devices_may_have_written(RamLoad *rl)
{
    FOR_EACH_BLOCK(b, rl) {
        if (cpu_physical_memory_get_dirty(b->ram->rb->offset,
                                          b->ram->rb->used_length,
                                          DIRTY_MEMORY_CHECKPOINT)) {
            return true;
        }
    }
    /* The writes of vhost reach the dirty log together with the guest's. */
    return vhost_get_max_memslots() != UINT_MAX;
}

void cp_ram_shadows_survey(RamLoad *rl)
{
    Shadows *s = &rl->shadows;

    s->kind = cp_shadow_survey();
    s->outdated = s->kind == CP_SHADOWS_ANY ||
                  (s->kind && devices_may_have_written(rl));
}

static void *drop_thread(void *opaque)
{
    Shadows *s = opaque;

    cp_shadow_drop(&s->err);
    return NULL;
}

/*
 * Comparing the maps of two checkpoints leaves the other cores idle, and the
 * pages in which they differ nearly always call for a drop.
 */
void cp_ram_shadows_begin(RamLoad *rl)
{
    CpLoad *load = rl->load;
    Shadows *s = &rl->shadows;

    if (s->kind && load->kind == CP_LOAD_ROLLBACK &&
        load->base->id != load->manifest->id && cp_room_threads(1)) {
        s->outdated = s->dropping = true;
        qemu_thread_create(&s->thread, "cp-load", drop_thread, s,
                           QEMU_THREAD_JOINABLE);
    }
}

void cp_ram_shadows_watch(RamLoad *rl, const void *before, const void *after,
                          size_t size)
{
    Shadows *s = &rl->shadows;

    if (s->kind && !qatomic_read(&s->outdated) &&
        cp_shadow_outdated(before, after, size)) {
        qatomic_set(&s->outdated, true);
    }
}

bool cp_ram_shadows_end(RamLoad *rl, bool written, Error **errp)
{
    Shadows *s = &rl->shadows;

    if (s->dropping) {
        qemu_thread_join(&s->thread);
    } else if (written && s->outdated) {
        cp_shadow_drop(&s->err);
    }
    written &= !s->err;
    /* This keeps the first error. */
    error_propagate(errp, s->err);
    return written;
}
