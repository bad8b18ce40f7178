/*
 * The memory in a landmark
 *
 * Every warm page is hashed, and that alone makes a landmark sound.  The rest
 * is for the speed of a replay, which may come by with the right registers at
 * each turn of a loop.  A page that has changed since the last landmark gets a
 * hash of its own, and a few of its changed words are given as they are.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "written.h"

#define PAGE_WORDS (TARGET_PAGE_SIZE / sizeof(uint64_t))
#define COPIES 64
#define WORDS_PER_PAGE 8
/* A page with more changed words is a buffer, and has no loop's counter. */
#define BUSY_WORDS 128

struct CpCopies {
    uint64_t physical[COPIES];
    uint64_t words[COPIES][PAGE_WORDS];
    unsigned next; /* to be replaced */
};

typedef struct Visit {
    CpLandmark *mark;
    const CpGuestRam *ram;
    CpCopies *copies;
    unsigned copied;
    const CpRamRange *run_range; /* of the last check, if that may grow */
} Visit;

CpCopies *cp_copies_new(void)
{
    return g_new0(CpCopies, 1);
}

static void add_words(GArray *words, uint64_t physical, const uint64_t *old,
                      const uint64_t *new)
{
    uint16_t changed[PAGE_WORDS];
    unsigned count = 0, taken;

    for (unsigned i = 0; i < PAGE_WORDS; i++) {
        changed[count] = i;
        count += old[i] != new[i];
    }
    taken = count > BUSY_WORDS ? 1 : MIN(count, WORDS_PER_PAGE);
    for (unsigned n = 0; n < taken; n++) {
        unsigned i = changed[n * count / taken];
        CpCheck check = { physical + i * sizeof(*new), new[i] };

        g_array_append_val(words, check);
    }
}

static void compare_with_copy(Visit *v, uint64_t physical, const void *page)
{
    CpCopies *copies = v->copies;
    unsigned i = 0;

    while (i < COPIES && copies->physical[i] != physical) {
        i++;
    }
    if (i < COPIES) {
        add_words(v->mark->words, physical, copies->words[i], page);
    } else if (v->copied++ < COPIES / 2) {
        i = copies->next++ % COPIES;
        copies->physical[i] = physical;
    } else {
        return;
    }
    memcpy(copies->words[i], page, TARGET_PAGE_SIZE);
}

/* Add the page to the last run of unchanged ones, if it comes right after. */
static bool extend_run(Visit *v, const CpRamRange *range, uint64_t physical,
                       uint64_t hash)
{
    GArray *pages = v->mark->pages;
    CpCheck *run;
    uint64_t count;

    if (range != v->run_range) {
        return false;
    }
    run = &g_array_index(pages, CpCheck, pages->len - 1);
    count = (run->address & ~TARGET_PAGE_MASK) + 1;
    if (count == CP_RUN_PAGES_MAX || physical !=
        (run->address & TARGET_PAGE_MASK) + count * TARGET_PAGE_SIZE) {
        return false;
    }
    run->address++;
    run->value = cp_run_hash(run->value, hash);
    return true;
}

static bool visit(void *opaque, uint64_t physical, uint64_t *last_hash)
{
    Visit *v = opaque;
    const CpRamRange *range = cp_guest_ram_find(v->ram, physical, 1);
    const void *page = range->host + (physical - range->physical);
    uint64_t hash = cp_page_hash(page);
    CpCheck check = { physical, cp_run_hash(0, hash) };
    bool changed = hash != *last_hash;

    *last_hash = hash;
    if (changed) {
        compare_with_copy(v, physical, page);
    } else if (extend_run(v, range, physical, hash)) {
        return false;
    }
    g_array_append_val(v->mark->pages, check);
    v->run_range = changed ? NULL : range;
    return changed;
}

void cp_describe_written(CpLandmark *mark, CpMirrors *mirrors,
                         const CpGuestRam *ram, CpCopies *copies)
{
    Visit v = { .mark = mark, .ram = ram, .copies = copies };

    cp_mirrors_visit_warm(mirrors, visit, &v);
}
