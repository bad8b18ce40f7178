/*
 * Overwriting pages, and keeping what they had until the load has succeeded
 *
 * Most of a changed page is usually as it was.  So a page is compared in
 * pieces, and only those that differ are kept and written.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/worker.h"
#include "exec/ram_addr.h"
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "qemu/units.h"
#include "load.h"

#define PIECE 256
#define SLAB_BYTES (1 * MiB)

/* Bytes of one page that were overwritten */
typedef struct Undo {
    void *host;
    uint32_t size;
    bool zeros; /* then there is no @data */
    uint8_t data[] QEMU_ALIGNED(8);
} Undo;

typedef struct UndoSlab {
    struct UndoSlab *earlier;
    size_t used;
    uint8_t undos[SLAB_BYTES];
} UndoSlab;

static size_t undo_bytes(const Undo *undo)
{
    return sizeof(*undo) + (undo->zeros ? 0 : undo->size);
}

/* The load has asked for room as it began, which covers the first slab. */
static bool add_slab(Loader *loader)
{
    UndoSlab *slab = !loader->undo || cp_room_for(SLAB_BYTES, 0, NULL)
                     ? g_try_new(UndoSlab, 1) : NULL;

    if (!slab) {
        error_setg(&loader->err, "the host has no memory to keep the VM's "
                   "present state in; load in a new process");
        return false;
    }
    slab->earlier = loader->undo;
    slab->used = 0;
    loader->undo = slab;
    return true;
}

/* @old has what is at @host, and reading it allocates no page. */
static bool keep(Loader *loader, void *host, const void *old, size_t size)
{
    Undo head = { host, size, buffer_is_zero(old, size) }, *undo;

    if ((!loader->undo ||
         loader->undo->used + undo_bytes(&head) > SLAB_BYTES) &&
        !add_slab(loader)) {
        return false;
    }
    undo = (Undo *)(loader->undo->undos + loader->undo->used);
    loader->undo->used += undo_bytes(&head);
    *undo = head;
    if (!head.zeros) {
        memcpy(undo->data, old, size);
    }
    return true;
}

/* The first piece from @at on that is @equal in both pages, or their end */
static size_t find_piece(const void *a, const void *b, size_t at, bool equal)
{
    while (at < CP_BLOCK_SIZE && !memcmp(a + at, b + at, PIECE) != equal) {
        at += PIECE;
    }
    return at;
}

bool cp_ram_write_page(Loader *loader, Block *block, uint64_t page,
                       const void *data)
{
    static const uint8_t zeros[CP_BLOCK_SIZE];
    void *host = block->ram->host + page * CP_BLOCK_SIZE;
    const void *now = cp_ram_peek(block->ram, page, &loader->hole);
    bool undoable = block->method != METHOD_REPAIR;

    if (data ? !memcmp(now, data, CP_BLOCK_SIZE)
             : buffer_is_zero(now, CP_BLOCK_SIZE)) {
        return true;
    }
    if (block->ram->rb->flags & RAM_READONLY) {
        error_setg(&loader->err, "read-only memory '%s' differs from the "
                   "checkpoint's; start with the same file",
                   block->ram->rb->idstr);
        return false;
    }
    if (undoable && block->changed) {
        set_bit_atomic(page, block->changed);
    }

    data = data ?: zeros;
    for (size_t at = find_piece(now, data, 0, false), end; at < CP_BLOCK_SIZE;
         at = find_piece(now, data, end + PIECE, false)) {
        end = find_piece(now, data, at + PIECE, true);
        cp_ram_shadows_watch(loader->rl, now + at, data + at, end - at);
        if (undoable && !keep(loader, host + at, now + at, end - at)) {
            return false;
        }
        memcpy(host + at, data + at, end - at);
    }
    return true;
}

static void put_slab_back(const UndoSlab *slab)
{
    const Undo *undo;

    for (size_t at = 0; at < slab->used; at += undo_bytes(undo)) {
        undo = (const Undo *)(slab->undos + at);
        if (undo->zeros) {
            memset(undo->host, 0, undo->size);
        } else {
            memcpy(undo->host, undo->data, undo->size);
        }
    }
}

void cp_ram_settle_old_pages(RamLoad *rl, bool put_back)
{
    for (Loader *l = rl->loaders; l < rl->loaders + rl->threads; l++) {
        while (l->undo) {
            g_autofree UndoSlab *slab = l->undo;

            l->undo = slab->earlier;
            if (put_back) {
                put_slab_back(slab);
            }
        }
    }
}
