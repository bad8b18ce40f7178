/*
 * The guest's regions, in a fake RAM
 *
 * It has 128 pages from address 1 MiB on, which are pages 64 to 191 of all RAM.
 * A reset empties the last of them.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/ram/regions.h"
#include "cp/guest/port.h"
#include "exec/memory.h"
#include "qemu/bitmap.h"
#include "qemu/module.h"

#define START MiB
#define PAGES 128
#define ADDRESS(page) (START + (page) * CP_PORT_PAGE)

static const CpRamBlock block = { .first = 64, .pages = PAGES };
static DECLARE_BITMAP(marked, PAGES);

uint32_t cp_ram_generation(void)
{
    return 1;
}

uint64_t cp_ram_page_limit(void)
{
    return block.first + PAGES;
}

ram_addr_t cp_ram_locate(hwaddr address, hwaddr size)
{
    return size && address >= START && address + size <= ADDRESS(PAGES)
           ? address - START + block.first * CP_PORT_PAGE : RAM_ADDR_INVALID;
}

bool cp_ram_survives_reset(hwaddr address)
{
    return address != ADDRESS(PAGES - 1);
}

void cp_ram_log_mark(ram_addr_t addr, uint64_t size)
{
    bitmap_set(marked, addr / CP_PORT_PAGE - block.first, size / CP_PORT_PAGE);
}

static void add_pages(uint64_t page, uint64_t count)
{
    cp_regions_add_pages(ADDRESS(page) / CP_PORT_PAGE << CP_PORT_PAGES_BITS |
                         count);
}

static int add(uint64_t key, uint64_t page, uint64_t count, bool persistent)
{
    cp_regions_begin(key);
    add_pages(page, count);
    return cp_regions_finish(persistent);
}

/* Among the first 64 pages */
static unsigned long excluded(void)
{
    unsigned long from[2] = { ~0UL, 0 }, to[2] = {};

    g_assert_cmpuint(cp_regions_move_excluded(&block, from, to), ==,
                     ctpopl(to[0]));
    g_assert_cmphex(from[0], ==, ~to[0]);
    return to[0];
}

static unsigned long persistent(const uint64List *described)
{
    g_autofree unsigned long *pages = cp_regions_persistent(described, &block);

    return pages ? pages[0] : 0;
}

static void set_up(void *unused, const void *data)
{
    cp_regions_init();
    cp_regions_reset();
    bitmap_zero(marked, PAGES);
}

static void test_excluded(void *unused, const void *data)
{
    g_assert_cmpint(add(1, 4, 4, false), ==, CP_PORT_DONE);
    g_assert_cmpint(add(2, 8, 4, true), ==, CP_PORT_DONE);
    g_assert_cmphex(excluded(), ==, 0xf0);
    g_assert_cmphex(marked[0], ==, 0xf0);
}

static void test_persistent(void *unused, const void *data)
{
    g_autoptr(uint64List) described = NULL;

    add(1, 0, 2, true);
    add(2, 4, 1, true);
    described = cp_regions_describe();
    add(3, 8, 1, true);
    g_assert_cmphex(persistent(described), ==, 0x13);

    /* Another region under the same key is not the checkpoint's. */
    cp_regions_drop(1);
    add(1, 0, 3, true);
    g_assert_cmphex(persistent(described), ==, 0x10);
    g_assert_cmphex(persistent(NULL), ==, 0);
}

static void test_refusals(void *unused, const void *data)
{
    g_assert_cmpint(add(1, PAGES - 1, 2, false), ==, CP_PORT_NOT_RAM);
    g_assert_cmpint(add(1, PAGES - 1, 1, true), ==, CP_PORT_NOT_RAM);
    g_assert_cmpint(add(1, 0, 0, false), ==, CP_PORT_NOT_RAM);
    for (int i = 0; i < 3; i++) {
        g_assert_cmpint(add(1, 0, PAGES, true), ==, CP_PORT_DONE);
    }
    g_assert_cmpint(add(1, 0, 1, false), ==, CP_PORT_TOO_MANY);
    g_assert_cmphex(excluded(), ==, 0);

    cp_regions_drop(1);
    for (int i = 0; i < CP_PORT_MAX_REGIONS; i++) {
        g_assert_cmpint(add(1, 0, 1, false), ==, CP_PORT_DONE);
    }
    g_assert_cmpint(add(1, 1, 1, false), ==, CP_PORT_TOO_MANY);
    g_assert_cmphex(excluded(), ==, 0x1);
}

static void test_fragments(void *unused, const void *data)
{
    g_autoptr(GArray) found = g_array_new(false, false, sizeof(CpFragment));

    cp_regions_begin(1);
    for (int i = 0; i < 3; i++) {
        cp_regions_add_bytes(ADDRESS(i) << CP_PORT_BYTES_BITS | 10);
    }
    g_assert_cmpint(cp_regions_finish(false), ==, CP_PORT_TOO_MANY);

    cp_regions_begin(1);
    cp_regions_add_bytes((ADDRESS(2) - 100) << CP_PORT_BYTES_BITS | 100);
    g_assert_cmpint(cp_regions_finish(false), ==, CP_PORT_DONE);
    cp_regions_fragments(NULL, found);
    g_assert_cmpuint(found->len, ==, 1);
    g_assert_cmphex(g_array_index(found, CpFragment, 0).address, ==,
                    ADDRESS(2) - 100);
    g_assert_cmpuint(g_array_index(found, CpFragment, 0).size, ==, 100);
    g_assert_cmphex(excluded(), ==, 0);
}

/* Keys are a process, of two, in the upper half, and a number from 1 to 4. */
static void test_random(void *unused, const void *data)
{
    unsigned long model[2][5] = {};

    for (int round = 0; round < 2000; round++) {
        uint64_t owner = g_test_rand_int_range(0, 2);
        int number = g_test_rand_int_range(1, 5);
        int dropped = g_test_rand_int_range(0, 5);
        unsigned long all = 0;

        cp_regions_drop(owner << 32 | number);
        model[owner][number] = 0;
        cp_regions_begin(owner << 32 | number);
        for (int runs = g_test_rand_int_range(1, 4); runs; runs--) {
            int page = g_test_rand_int_range(0, 60);

            add_pages(page, 3);
            model[owner][number] |= 7UL << page;
        }
        /* A drop may come while another region is half described. */
        cp_regions_drop(!owner * (1ULL << 32) | dropped);
        for (int i = 1; i < 5; i++) {
            model[!owner][i] *= dropped && dropped != i;
            all |= model[0][i] | model[1][i];
        }
        g_assert_cmpint(cp_regions_finish(false), ==, CP_PORT_DONE);
        g_assert_cmphex(excluded(), ==, all);
    }
}

#define ADD(path, test) \
    g_test_add_vtable("/regions/" path, 0, NULL, set_up, test, NULL)

static void register_tests(void)
{
    ADD("excluded-pages-are-dirty-and-skipped", test_excluded);
    ADD("persistent-only-if-still-the-same", test_persistent);
    ADD("refused-ones-leave-no-trace", test_refusals);
    ADD("fragments", test_fragments);
    ADD("table-follows-model", test_random);
}

libqos_init(register_tests);
