/*
 * Excluded and persistent memory
 *
 * SPDX-License-Identifier: MIT
 */

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include "device.h"

#define PAGE ((uintptr_t)CP_PORT_PAGE)

typedef struct Region {
    uintptr_t start, end;
    int command; /* 0 if the slot is free */
} Region;

/* Under the port's lock */
static Region regions[QEMUCP_PINS];

static void forget(void)
{
    memset(regions, 0, sizeof(regions));
    qemucp_forget_pins();
}

static void __attribute__((constructor)) init(void)
{
    pthread_atfork(NULL, NULL, forget);
}

static int ascending(const void *a, const void *b)
{
    const uint64_t *x = a, *y = b;

    return (*x > *y) - (*x < *y);
}

static void send_pages(uint64_t *frames, size_t count)
{
    qsort(frames, count, sizeof(*frames), ascending);
    for (size_t i = 0, run; i < count; i += run) {
        run = 1;
        while (i + run < count && frames[i + run] == frames[i] + run) {
            run++;
        }
        qemucp_port_write(CP_PORT_PAGES, frames[i] << CP_PORT_PAGES_BITS | run);
    }
}

static void send_bytes(uint64_t frame, uintptr_t start, uintptr_t end)
{
    qemucp_port_write(CP_PORT_BYTES, (frame * PAGE + start % PAGE) <<
                                     CP_PORT_BYTES_BITS | (end - start));
}

static int send_region(int slot, Region r, size_t pages)
{
    uint64_t *frames = qemucp_frames((void *)r.start, pages);
    size_t first = 0;

    if (!frames) {
        return -1;
    }
    qemucp_port_write(CP_PORT_KEY, qemucp_key(slot));
    if (r.start % PAGE) {
        send_bytes(frames[first++], r.start,
                   pages == 1 ? r.end : (r.start & -PAGE) + PAGE);
    }
    if (r.end % PAGE && first < pages) {
        send_bytes(frames[--pages], r.end & -PAGE, r.end);
    }
    send_pages(frames + first, pages - first);
    free(frames);
    return qemucp_port_command(r.command);
}

static int add(Region r)
{
    uintptr_t first_page = r.start & -PAGE;
    size_t pages = (r.end - first_page + PAGE - 1) / PAGE;
    int slot = 0;

    if (r.start >= r.end) {
        return 0;
    }
    while (slot < QEMUCP_PINS && regions[slot].command) {
        slot++;
    }
    if (slot == QEMUCP_PINS) {
        errno = ENOSPC;
        return -1;
    }
    if (qemucp_pin(slot, (void *)first_page, pages * PAGE) < 0) {
        uintptr_t middle = first_page + pages / 2 * PAGE;

        /*
         * io_uring may refuse to pin a file on tmpfs together with other
         * memory, such as the static data that follows it.
         */
        if (errno != EINVAL || pages == 1) {
            return -1;
        }
        return add((Region) { r.start, middle, r.command }) ?:
               add((Region) { middle, r.end, r.command });
    }
    if (send_region(slot, r, pages) < 0) {
        qemucp_unpin(slot);
        return -1;
    }
    regions[slot] = r;
    return 0;
}

/* Add what remains of a region before dropping it, so that there is no gap. */
static int take_out(uintptr_t start, uintptr_t end)
{
    for (int slot = 0; slot < QEMUCP_PINS; slot++) {
        Region r = regions[slot];

        if (!r.command || r.end <= start || end <= r.start) {
            continue;
        }
        if (add((Region) { r.start, start, r.command }) < 0 ||
            add((Region) { end, r.end, r.command }) < 0) {
            return -1;
        }
        qemucp_port_write(CP_PORT_DROP, qemucp_key(slot));
        qemucp_unpin(slot);
        regions[slot].command = 0;
    }
    return 0;
}

static int change(void *addr, size_t len, int command)
{
    uintptr_t start = (uintptr_t)addr, end = start + len;
    int ret;

    if (end < start || end + QEMUCP_PIN_MAX < end) {
        errno = EFAULT;
        return -1;
    }
    if (qemucp_port_lock() < 0) {
        return -1;
    }
    ret = len ? take_out(start, end) : 0;
    for (uintptr_t at = start, next; command && !ret && at < end; at = next) {
        next = (at & -PAGE) + QEMUCP_PIN_MAX;
        ret = add((Region) { at, next < end ? next : end, command });
        if (ret < 0) {
            take_out(start, end);
        }
    }
    qemucp_port_unlock();
    return ret;
}

int qemucp_exclude(void *addr, size_t len)
{
    return change(addr, len, CP_PORT_EXCLUDE);
}

int qemucp_persist(void *addr, size_t len)
{
    return change(addr, len, CP_PORT_PERSIST);
}

int qemucp_include(void *addr, size_t len)
{
    return change(addr, len, 0);
}
