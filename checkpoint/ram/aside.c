/*
 * Moving a block's pages aside, so that a load that fails can give them back
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "exec/ram_addr.h"
#include "hw/boards.h"
#include "qapi/error.h"
#include "qemu/bitmap.h"
#include "system/hostmem.h"
#include "load.h"

/* No block gets more mappings than this.  A process may have some 65,000. */
#define MAX_STRIDES 2048

/* In a page's entry of /proc/self/pagemap: it is in memory, or in swap. */
#define PAGE_EXISTS (BIT_ULL(63) | BIT_ULL(62))

size_t cp_ram_stride(const Block *block)
{
    return ROUND_UP(DIV_ROUND_UP(block->root.size, MAX_STRIDES),
                    UNIT_PAGES * CP_BLOCK_SIZE);
}

void cp_ram_allow_merging(const Block *block)
{
    HostMemoryBackend *backend = cp_ram_backend(block->ram);

    if (backend ? backend->merge : machine_mem_merge(current_machine)) {
        madvise(block->ram->host, block->root.size, MADV_MERGEABLE);
    }
}

/* For anonymous memory.  False if the host does not tell. */
static bool is_empty(int pagemap, const void *host, size_t size)
{
    size_t pages = size / CP_BLOCK_SIZE, bytes = pages * sizeof(uint64_t);
    off_t offset = (uintptr_t)host / CP_BLOCK_SIZE * sizeof(uint64_t);
    g_autofree uint64_t *entries = g_malloc(bytes);
    uint64_t all = 0;

    if (pread(pagemap, entries, bytes, offset) != bytes) {
        return false;
    }
    for (size_t i = 0; i < pages; i++) {
        all |= entries[i];
    }
    return !(all & PAGE_EXISTS);
}

/*
 * mremap() unmaps @to, and then undoes any merging of equal pages (KSM), which
 * a signal interrupts.  Another thread could then be given the hole, and lose
 * it when the call starts again.  So merging has to be undone beforehand.
 */
static bool move(void *to, void *from, size_t size)
{
    /* EINVAL is from a host without KSM. */
    return (!RETRY_ON_EINTR(madvise(from, size, MADV_UNMERGEABLE)) ||
            errno == EINVAL) &&
           mremap(from, size, size,
                  MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP,
                  to) != MAP_FAILED;
}

/* Returns 0 or an errno. */
static int move_strides(Block *block)
{
    size_t size = block->root.size, stride = cp_ram_stride(block);
    int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC), err = 0;

    for (size_t at = 0; at < size && !err; at += stride) {
        size_t length = MIN(stride, size - at);
        void *host = block->ram->host + at;

        /* Linux may visit each address to undo merging: 20 ms for a GiB. */
        if (!cp_ram_on_template() && is_empty(pagemap, host, length)) {
            continue;
        }
        if (move(block->aside + at, host, length)) {
            set_bit(at / stride, block->moved);
        } else {
            err = errno;
        }
    }
    if (pagemap >= 0) {
        close(pagemap);
    }
    return err;
}

bool cp_aside_make(Block *block, Error **errp)
{
    int err;

    if (!cp_room_for(block->root.size, 0, errp)) {
        return false;
    }
    block->aside = qemu_anon_ram_alloc(block->root.size, NULL, false, true);
    block->moved = bitmap_new(MAX_STRIDES);
    err = block->aside ? move_strides(block) : errno;
    if (err) {
        error_setg_errno(errp, err, "the host cannot move the pages of '%s'",
                         block->ram->rb->idstr);
        cp_aside_put_back(block);
        return false;
    }
    cp_ram_allow_merging(block);
    return true;
}

void cp_aside_put_back(Block *block)
{
    size_t size = block->root.size, stride = cp_ram_stride(block);

    for (size_t at = 0; at < size; at += stride) {
        if (test_bit(at / stride, block->moved) &&
            !move(block->ram->host + at, block->aside + at,
                  MIN(stride, size - at))) {
            error_setg_errno(&error_fatal, errno,
                             "Cannot give '%s' its pages back",
                             block->ram->rb->idstr);
        }
    }
    cp_ram_allow_merging(block);
    cp_aside_drop(block);
}

void cp_aside_drop(Block *block)
{
    qemu_anon_ram_free(g_steal_pointer(&block->aside), block->root.size);
    g_clear_pointer(&block->moved, g_free);
}
