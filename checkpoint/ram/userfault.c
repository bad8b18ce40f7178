/*
 * Giving pages to empty memory through userfaultfd
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sys/ioctl.h>
#include "exec/memory.h"
#include "qapi/error.h"
#include "qemu/userfaultfd.h"
#include "userfault.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* since Linux 6.1 */
#endif

#define UNIT_SIZE (UNIT_PAGES * CP_BLOCK_SIZE)

/* Atomic: the host does not know UFFDIO_MOVE, or forbids it. */
static bool cannot_move;

int cp_uffd_open(GPtrArray *blocks, Error **errp)
{
    int uffd = uffd_open(O_CLOEXEC | O_NONBLOCK);
    bool ok = uffd >= 0 &&
              !ioctl(uffd, UFFDIO_API, &(struct uffdio_api) { UFFD_API });

    for (unsigned i = 0; ok && i < blocks->len; i++) {
        CpRamBlock *ram = blocks->pdata[i];

        ok = !ioctl(uffd, UFFDIO_REGISTER, &(struct uffdio_register) {
            .range = { (uintptr_t)ram->host, ram->pages * CP_BLOCK_SIZE },
            .mode = UFFDIO_REGISTER_MODE_MISSING,
        });
    }
    if (!ok) {
        error_setg_errno(errp, errno, "the host denies userfaultfd");
        if (uffd >= 0) {
            close(uffd);
        }
        return -1;
    }
    return uffd;
}

void cp_uffd_release(int uffd, const CpRamBlock *ram)
{
    uint64_t size = ram->pages * CP_BLOCK_SIZE;

    uffd_unregister_memory(uffd, ram->host, size);
    /* Linux has woken them too early: a fault may have come after that. */
    uffd_wakeup(uffd, ram->host, size);
}

bool cp_uffd_copy(int uffd, void *to, const void *from, size_t pages,
                  Error **errp)
{
    for (size_t at = 0, size = pages * CP_BLOCK_SIZE; at < size;) {
        struct uffdio_copy copy = {
            .dst = (uintptr_t)to + at,
            .src = (uintptr_t)from + at,
            .len = size - at,
        };
        int err = ioctl(uffd, UFFDIO_COPY, &copy) ? errno : 0;

        if (err && err != EEXIST && err != EAGAIN) {
            error_setg_errno(errp, err, "the host has refused a page");
            return false;
        }
        at += err == EEXIST ? CP_BLOCK_SIZE : MAX(copy.copy, 0);
    }
    return true;
}

bool cp_uffd_zero(int uffd, void *to, size_t pages, Error **errp)
{
    struct uffdio_zeropage zero = {
        .range = { (uintptr_t)to, pages * CP_BLOCK_SIZE },
    };

    if (ioctl(uffd, UFFDIO_ZEROPAGE, &zero) && errno != EEXIST &&
        errno != EAGAIN) {
        error_setg_errno(errp, errno, "the host has refused a page");
        return false;
    }
    uffd_wakeup(uffd, to, CP_BLOCK_SIZE);
    return true;
}

bool cp_spare_suits(const CpRamBlock *ram)
{
    HostMemoryBackend *backend = cp_ram_backend(ram);

    /* A page that is moved stays on the NUMA node that it was allocated on. */
    return QEMU_PTR_IS_ALIGNED(ram->host, UNIT_SIZE) &&
           !(backend && backend->policy != HOST_MEM_POLICY_DEFAULT);
}

static uint8_t *map_unit(void)
{
    uint8_t *map = mmap(NULL, 2 * UNIT_SIZE, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uint8_t *unit;

    if (map == MAP_FAILED) {
        return NULL;
    }
    unit = QEMU_ALIGN_PTR_DOWN(map + UNIT_SIZE, UNIT_SIZE);
    munmap(map, unit - map);
    munmap(unit + UNIT_SIZE, map + UNIT_SIZE - unit);
    madvise(unit, UNIT_SIZE, MADV_HUGEPAGE);
    /* A page that a child process has shared can no longer be moved. */
    madvise(unit, UNIT_SIZE, MADV_DONTFORK);
    return unit;
}

bool cp_spare_prepare(CpSpare *spare)
{
    unsigned char present;

    if (qatomic_read(&cannot_move)) {
        return false;
    }
    spare->page = spare->page ?: map_unit();
    if (!spare->page) {
        return false;
    }
    /* The page is huge if touching its start has brought in its end too. */
    qatomic_set(spare->page, 0);
    return !mincore(spare->page + UNIT_SIZE - CP_BLOCK_SIZE, CP_BLOCK_SIZE,
                    &present) && (present & 1);
}

bool cp_spare_move(CpSpare *spare, int uffd, void *to)
{
    struct uffdio_move move = {
        .dst = (uintptr_t)to,
        .src = (uintptr_t)spare->page,
        .len = UNIT_SIZE,
    };

    if (!ioctl(uffd, UFFDIO_MOVE, &move)) {
        return true;
    }
    if (errno != EEXIST && errno != EAGAIN && errno != EBUSY) {
        qatomic_set(&cannot_move, true);
    }
    return false;
}

void cp_spare_release(CpSpare *spare)
{
    if (spare->page) {
        munmap(g_steal_pointer(&spare->page), UNIT_SIZE);
    }
}

void cp_unit_collapse(void *unit)
{
    madvise(unit, UNIT_SIZE, MADV_COLLAPSE);
}
