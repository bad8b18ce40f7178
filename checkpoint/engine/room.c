/*
 * Asking for memory before it is needed
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sched.h>
#include "qapi/error.h"
#include "qemu/units.h"
#include "worker.h"

/* The C library sets this much aside for each thread that allocates. */
#define ARENA_SIZE (64 * MiB)
/* This is enough even if QEMU starts a thread of its own meanwhile. */
#define RESERVE (ARENA_SIZE + 48 * MiB)

static uint64_t thread_size(void)
{
    pthread_attr_t attr;
    size_t stack;

    pthread_attr_init(&attr);
    pthread_attr_getstacksize(&attr, &stack);
    pthread_attr_destroy(&attr);
    return stack + ARENA_SIZE;
}

bool cp_room_for(uint64_t bytes, int threads, Error **errp)
{
    uint64_t size = bytes + threads * thread_size() + RESERVE;
    void *probe = mmap(NULL, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    if (probe == MAP_FAILED) {
        error_setg(errp, "QEMU has no memory to spare: this takes %" PRIu64
                   " MiB of address space; raise its limit (ulimit -v), or "
                   "free some memory", DIV_ROUND_UP(size, MiB));
        return false;
    }
    munmap(probe, size);
    return true;
}

int cp_host_cores(void)
{
    cpu_set_t set;

    /* This fails on a host with more cores than the set has room for. */
    return sched_getaffinity(0, sizeof(set), &set) ? g_get_num_processors()
                                                   : CPU_COUNT(&set);
}

int cp_room_threads(int most)
{
    while (most > 0 && !cp_room_for(0, most, NULL)) {
        most /= 2;
    }
    return most;
}
