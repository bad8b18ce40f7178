/*
 * Guest RAM that is a shared mapping of a file
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "checkpoint/ram-shared.h"
#include "checkpoint/store.h"
#include "exec/ram_addr.h"
#include "hw/qdev-core.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/memfd.h"
#include "system/system.h"

/* Even a read fills a hole in shared memory, so ask the file first. */
const void *cp_ram_peek(const CpRamBlock *block, uint64_t page, CpHole *hole)
{
    static const uint8_t zeros[CP_BLOCK_SIZE] QEMU_ALIGNED(CP_BLOCK_SIZE);
    RAMBlock *rb = block->rb;
    off_t data;

    if (block->sparse &&
        (hole->block != block || page < hole->start || page >= hole->end)) {
        data = lseek(rb->fd, rb->fd_offset + page * CP_BLOCK_SIZE, SEEK_DATA);
        *hole = (CpHole) {
            block, page, data >= 0 ? (data - rb->fd_offset) / CP_BLOCK_SIZE :
                         errno == ENXIO ? block->pages : page
        };
    }
    return block->sparse && page < hole->end
           ? zeros : block->host + page * CP_BLOCK_SIZE;
}

/*
 * Under -load-cp the file may be the RAM of a VM that still runs.  A private
 * mapping would follow that VM's writes, and would be of no use to vhost-user,
 * so new shared memory stands in for the file.  Devices write to their memory
 * as they are made, and only then does it show what checkpoints hold.  So every
 * file gets a stand-in at first, and those that checkpoints do not hold, such
 * as the buffer of checkpoint-port, come back before the first reset.
 */
typedef struct StandIn {
    Notifier machine_done;
    MemoryRegion *mr;
    int file;
} StandIn;

/* Takes @fd. */
static bool map_instead(RAMBlock *rb, int fd, Error **errp)
{
    int flags = MAP_SHARED | MAP_FIXED |
                (rb->flags & RAM_NORESERVE ? MAP_NORESERVE : 0);
    bool ok = mmap(rb->host, rb->max_length, PROT_READ | PROT_WRITE, flags, fd,
                   rb->fd_offset) != MAP_FAILED &&
              dup3(fd, rb->fd, O_CLOEXEC) >= 0;

    if (!ok) {
        error_setg_errno(errp, errno, "Cannot map the memory '%s'",
                         memory_region_name(rb->mr));
    }
    close(fd);
    return ok;
}

static void settle(Notifier *notifier, void *unused)
{
    g_autofree StandIn *s = container_of(notifier, StandIn, machine_done);

    if (qemu_ram_is_migratable(s->mr->ram_block)) {
        warn_report("-load-cp leaves the file of '%s' alone, since another VM "
                    "may run on it; what this VM writes there is kept only in "
                    "its checkpoints", memory_region_name(s->mr));
        close(s->file);
    } else {
        map_instead(s->mr->ram_block, s->file, &error_fatal);
    }
    memory_region_unref(s->mr);
    qemu_remove_machine_init_done_notifier(notifier);
}

bool cp_ram_backend_mapped(MemoryRegion *mr, Error **errp)
{
    RAMBlock *rb = mr->ram_block;
    bool huge = rb->page_size != qemu_real_host_page_size();
    g_autofree StandIn *s = NULL;
    struct stat st;
    int fd;

    /* A file without a name is this process's own. */
    if (!cp_cmdline_loading() || phase_check(PHASE_MACHINE_READY) ||
        !qemu_ram_is_shared(rb) || (rb->flags & RAM_READONLY) ||
        fstat(rb->fd, &st) < 0 || !st.st_nlink) {
        return true;
    }
    fd = qemu_memfd_create("cp-stand-in", rb->fd_offset + rb->max_length, huge,
                           huge ? rb->page_size : 0, 0, errp);
    if (fd < 0) {
        return false;
    }
    s = g_new(StandIn, 1);
    *s = (StandIn) { { settle }, mr, qemu_dup(rb->fd) };
    if (!map_instead(rb, fd, errp)) {
        close(s->file);
        return false;
    }
    memory_region_ref(mr);
    qemu_add_machine_init_done_notifier(&g_steal_pointer(&s)->machine_done);
    return true;
}
