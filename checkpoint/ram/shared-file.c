/*
 * Guest RAM that is a shared mapping of a file
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "cp/checkpoint/engine/load.h"
#include "exec/ram_addr.h"
#include "hw/mem/nvdimm.h"
#include "hw/qdev-core.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/memfd.h"
#include "system/runstate.h"
#include "system/system.h"
#include "ram.h"

/* Even a read allocates shared memory, so ask the file where its holes are. */
const void *cp_ram_peek(const CpRamBlock *block, uint64_t page, CpHole *hole)
{
    static const uint8_t zeros[CP_BLOCK_SIZE] QEMU_ALIGNED(CP_BLOCK_SIZE);
    RAMBlock *rb = block->rb;
    off_t data;

    if (block->sparse &&
        (hole->block != block || page < hole->start || page >= hole->end)) {
        data = lseek(rb->fd, rb->fd_offset + page * CP_BLOCK_SIZE, SEEK_DATA);
        *hole = (CpHole) { .block = block, .start = page, .end = page };
        if (data >= 0) {
            hole->end = (data - rb->fd_offset) / CP_BLOCK_SIZE;
        } else if (errno == ENXIO) {
            hole->end = block->pages;
        }
    }
    return block->sparse && page < hole->end
           ? zeros : block->host + page * CP_BLOCK_SIZE;
}

/*
 * Under -load-cp the file may be the RAM of a VM that still runs.  A private
 * mapping would follow that VM's writes, and would be of no use to vhost-user,
 * so new shared memory stands in for the file.  Only its device decides whether
 * memory is saved, and may write to it as it is realized.  So every file gets a
 * stand-in at first, and those that checkpoints do not save, such as the buffer
 * of checkpoint-port, are mapped again before the first reset.
 * An NVDIMM is a disk to the guest, so its stand-in is a file that stays.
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

static int is_nvdimm_of(Object *obj, void *backend)
{
    return object_dynamic_cast(obj, TYPE_NVDIMM) &&
           PC_DIMM(obj)->hostmem == backend;
}

typedef struct NvdimmFile {
    Notifier exit;
    char *path;
} NvdimmFile;

static void drop_if_not_loaded(Notifier *notifier, void *unused)
{
    if (runstate_check(RUN_STATE_PRELAUNCH) && cp_startup_load) {
        unlink(container_of(notifier, NvdimmFile, exit)->path);
    }
}

static void map_nvdimm_file(MemoryRegion *mr, int file)
{
    g_autofree char *original = object_property_get_str(mr->owner, "mem-path",
                                                        &error_fatal);
    RAMBlock *rb = mr->ram_block;
    NvdimmFile *nvdimm = g_new0(NvdimmFile, 1);
    struct stat st;
    int fd = -1;

    nvdimm->exit.notify = drop_if_not_loaded;
    nvdimm->path = g_strconcat(original, ".XXXXXX", NULL);
    errno = ENOTSUP;
    if (fstat(file, &st) == 0 && S_ISREG(st.st_mode)) {
        fd = g_mkstemp_full(nvdimm->path, O_RDWR | O_CLOEXEC, 0600);
    }
    if (fd >= 0) {
        qemu_add_exit_notifier(&nvdimm->exit);
    }
    if (fd < 0 || ftruncate(fd, rb->fd_offset + rb->max_length) < 0) {
        error_setg(&error_fatal, "Cannot make a file beside '%s' for what the "
                   "guest writes to its NVDIMM (%s); give -load-cp disks=image "
                   "to overwrite that one, or disks=scratch to drop the writes",
                   original, strerror(errno));
    }
    map_instead(rb, fd, &error_fatal);
    info_report("The NVDIMM '%s' now runs on '%s', which is kept; '%s' is left "
                "as it is", memory_region_name(mr), nvdimm->path, original);
}

static void choose_memory(Notifier *notifier, void *unused)
{
    g_autofree StandIn *s = container_of(notifier, StandIn, machine_done);

    if (!qemu_ram_is_migratable(s->mr->ram_block)) {
        map_instead(s->mr->ram_block, qemu_dup(s->file), &error_fatal);
    } else if (cp_startup_disk_mode() == CP_DISK_MODE_OVERLAY &&
               object_child_foreach_recursive(qdev_get_machine(), is_nvdimm_of,
                                              s->mr->owner)) {
        map_nvdimm_file(s->mr, s->file);
    } else {
        info_report("-load-cp leaves the file of '%s' alone, since another VM "
                    "may run on it; disks=image would use it",
                    memory_region_name(s->mr));
    }
    close(s->file);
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
    if (!cp_startup_load || phase_check(PHASE_MACHINE_READY) ||
        cp_startup_disk_mode() == CP_DISK_MODE_IMAGE ||
        !qemu_ram_is_shared(rb) || (rb->flags & RAM_READONLY) ||
        fstat(rb->fd, &st) < 0 || !st.st_nlink) {
        return true;
    }
    fd = qemu_memfd_create("cp-stand-in", rb->fd_offset + rb->max_length, huge,
                           huge ? rb->page_size : 0, 0, errp);
    if (fd < 0) {
        return false;
    }
    s = g_new0(StandIn, 1);
    s->machine_done.notify = choose_memory;
    s->mr = mr;
    s->file = qemu_dup(rb->fd);
    if (!map_instead(rb, fd, errp)) {
        close(s->file);
        return false;
    }
    memory_region_ref(mr);
    qemu_add_machine_init_done_notifier(&g_steal_pointer(&s)->machine_done);
    return true;
}
