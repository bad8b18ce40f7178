/*
 * The forecast: copying a template's pages just before a clone writes to them
 *
 * A page that a guest reads and then writes costs its vCPU two faults more if
 * it is shared than if it has been copied already.  Clones of one checkpoint
 * tend to write the same pages in the same order.  So in its first seconds,
 * each adds those that it writes to a list that they all share, and has the
 * host copy the ones that come next in it.
 *
 * Copying a page changes no byte, so a wrong list can only waste memory.  It
 * wastes little, since few pages are copied beyond those that have changed.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/accel/kvm/slots.h"
#include "qemu/bitmap.h"
#include "qemu/madvise.h"
#include "qemu/memfd.h"
#include "qemu/rcu.h"
#include "qemu/timer.h"
#include "system/cpu-timers.h"
#include "system/tcg.h"
#include "load.h"

#define LIST_PAGES 65536
#define FEWEST_AHEAD 64
#define MOST_AHEAD 1024
#define DURATION_MS 5000
/* Looks at the dirty log are rarer while the guest writes nothing new. */
#define SHORTEST_PERIOD_US 2000
#define LONGEST_PERIOD_US 32000
/* A look at much RAM takes long, so wait at least this many times as long. */
#define REST_FACTOR 10

/* All of it is atomic.  Pages have the numbers of their places in a template */
typedef struct List {
    uint32_t count;
    uint32_t entries[LIST_PAGES]; /* the page plus 1; 0 if not written yet */
    unsigned long listed[];
} List;

typedef struct Area {
    CpRamBlock *ram;
    uint64_t first; /* in the template */
    unsigned long *dirty;
} Area;

typedef struct Copied {
    const Area *area;
    uint64_t page;
} Copied;

struct CpForecast {
    CpHandover *handover;
    List *list;
    size_t list_size;

    /* For the first seconds only; @timer is NULL afterwards. */
    QEMUTimer *timer;
    int template_fd;
    GPtrArray *blocks;
    GArray *areas;
    GArray *ahead; /* of Copied: those that have not changed yet */
    uint32_t next; /* entry */
    uint64_t dirty_pages;
    int64_t period_us;
    int64_t left_us;
};

static void add_to_list(List *list, uint64_t page)
{
    unsigned long *word = &list->listed[BIT_WORD(page)];
    uint32_t at;

    if (qatomic_read(&list->count) < LIST_PAGES &&
        !(qatomic_fetch_or(word, BIT_MASK(page)) & BIT_MASK(page))) {
        at = qatomic_fetch_inc(&list->count);
        if (at < LIST_PAGES) {
            qatomic_set(&list->entries[at], page + 1);
        }
    }
}

/* Returns whether the guest has got to any new page. */
static bool note_dirty(CpForecast *f, const Area *area)
{
    bool any = false;

    RCU_READ_LOCK_GUARD();
    for (uint64_t i = 0; i < area->ram->pages / BITS_PER_LONG; i++) {
        unsigned long word = cp_ram_log_peek(area->ram, i) & ~area->dirty[i];

        area->dirty[i] |= word;
        for (; word; word &= word - 1) {
            add_to_list(f->list, area->first + i * BITS_PER_LONG + ctzl(word));
            f->dirty_pages++;
            any = true;
        }
    }
    return any;
}

/* KVM takes a page that has been copied for dirty as soon as it is read. */
static bool has_changed(CpForecast *f, const Copied *c)
{
    uint8_t old[CP_BLOCK_SIZE];

    return test_bit(c->page, c->area->dirty) &&
           pread(f->template_fd, old, sizeof(old),
                 (c->area->first + c->page) * CP_BLOCK_SIZE) == sizeof(old) &&
           memcmp(old, c->area->ram->host + c->page * CP_BLOCK_SIZE,
                  sizeof(old));
}

static void copy(CpForecast *f, uint64_t number)
{
    FOR_EACH_ELEMENT(Area, area, f->areas) {
        Copied c = { area, number - area->first };

        if (c.page < area->ram->pages && !test_bit(c.page, area->dirty)) {
            qemu_madvise(area->ram->host + c.page * CP_BLOCK_SIZE,
                         CP_BLOCK_SIZE, QEMU_MADV_POPULATE_WRITE);
            g_array_append_val(f->ahead, c);
        }
    }
}

static void copy_ahead(CpForecast *f)
{
    /* A guest that writes little is to waste little. */
    uint64_t limit = MIN(FEWEST_AHEAD + f->dirty_pages / 2, MOST_AHEAD);
    uint32_t entry;

    for (int i = f->ahead->len - 1; i >= 0; i--) {
        if (has_changed(f, &g_array_index(f->ahead, Copied, i))) {
            g_array_remove_index_fast(f->ahead, i);
        }
    }
    while (f->ahead->len < limit && f->next < LIST_PAGES &&
           (entry = qatomic_read(&f->list->entries[f->next]))) {
        copy(f, entry - 1);
        f->next++;
    }
}

static void look(void *opaque)
{
    int64_t start = g_get_monotonic_time(), rest_us;
    CpForecast *f = opaque;
    bool busy = false;

    /* A session takes its pages out of the dirty log. */
    if (cp_session() || f->left_us <= 0) {
        cp_forecast_stop(f);
        return;
    }
    cp_ram_log_sync();
    FOR_EACH_ELEMENT(Area, area, f->areas) {
        busy |= note_dirty(f, area);
    }
    rest_us = (g_get_monotonic_time() - start) * REST_FACTOR;
    f->period_us = busy ? SHORTEST_PERIOD_US
                        : MIN(2 * f->period_us, LONGEST_PERIOD_US);
    rest_us = MAX(rest_us, f->period_us);
    f->left_us -= rest_us;
    timer_mod(f->timer, qemu_clock_get_us(QEMU_CLOCK_VIRTUAL) + rest_us);
    copy_ahead(f);
}

static void area_clear(void *area)
{
    g_free(((Area *)area)->dirty);
}

static void start(CpForecast *f, RamLoad *rl)
{
    f->template_fd = rl->template_fd;
    f->blocks = g_ptr_array_ref(rl->ram);
    f->areas = g_array_new(false, false, sizeof(Area));
    g_array_set_clear_func(f->areas, area_clear);
    FOR_EACH_BLOCK(block, rl) {
        if (block->shared) {
            Area area = { block->ram, block->template_offset / CP_BLOCK_SIZE,
                          bitmap_new(block->ram->pages) };

            g_array_append_val(f->areas, area);
        }
    }
    f->ahead = g_array_new(false, false, sizeof(Copied));
    f->period_us = SHORTEST_PERIOD_US;
    f->left_us = DURATION_MS * 1000;
    /* This clock stands still until the guest runs. */
    f->timer = timer_new_us(QEMU_CLOCK_VIRTUAL, look, f);
    timer_mod(f->timer, 0);
}

void cp_forecast_stop(CpForecast *f)
{
    if (f && f->timer) {
        g_clear_pointer(&f->timer, timer_free);
        g_array_unref(f->ahead);
        g_array_unref(f->areas);
        g_ptr_array_unref(f->blocks);
    }
}

static bool map_list(CpForecast *f)
{
    int fd = cp_handover_file(f->handover);
    void *list;

    if (fd < 0) {
        fd = qemu_memfd_create("cp-forecast", f->list_size, false, 0,
                               F_SEAL_SHRINK, NULL);
        cp_handover_offer(f->handover, fd);
    }
    list = mmap(NULL, f->list_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    f->list = list == MAP_FAILED ? NULL : list;
    return f->list;
}

CpForecast *cp_forecast_new(RamLoad *rl)
{
    g_autofree char *name = g_strconcat(rl->template_name, "\nforecast", NULL);
    uint64_t pages = rl->template_size / CP_BLOCK_SIZE;
    CpForecast *f;

    /*
     * Our timer would change what a guest does under -icount, and reading KVM's
     * dirty ring causes more faults than we save.
     */
    if (tcg_enabled() ? icount_enabled() : !cp_kvm_rearms_by_page()) {
        return NULL;
    }
    f = g_new0(CpForecast, 1);
    f->list_size = sizeof(List) + BITS_TO_LONGS(pages) * sizeof(long);
    f->handover = cp_handover_join(name, NULL);
    if (f->handover && map_list(f)) {
        start(f, rl);
    } else {
        g_clear_pointer(&f, cp_forecast_free);
    }
    return f;
}

void cp_forecast_free(CpForecast *f)
{
    cp_forecast_stop(f);
    if (f->list) {
        munmap(f->list, f->list_size);
    }
    g_clear_pointer(&f->handover, cp_handover_leave);
    g_free(f);
}
