/*
 * Which pages are left unprotected
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/ram/capture.h"
#include "qemu/bitops.h"
#include "qemu/module.h"

static const CpRamBlock block = { .first = 64, .pages = 128 };

static void test_predict(void)
{
    const unsigned long dirty[2] = { 0x0f, 0x01 };
    unsigned long hot[2] = {};
    CpHotPages *last = cp_hot_new(192);

    /* One of another block, two that are dirty again, one that is not */
    set_bit(2, last->changed);
    set_bit(64 + 0, last->changed);
    set_bit(64 + 1, last->changed);
    set_bit(64 + 5, last->changed);
    set_bit(64 + 64, last->changed);
    g_assert_cmpuint(cp_hot_predict(last, &block, dirty, 1, hot), ==, 1);
    g_assert_true(hot[0] == 0 && hot[1] == 0x01);
    g_assert_cmpuint(cp_hot_predict(last, &block, dirty, 3, hot), ==, 3);
    g_assert_true(hot[0] == 0x03 && hot[1] == 0x01);
    cp_hot_free(last);
}

static void test_unknown(void)
{
    const unsigned long dirty[2] = { ~0UL, ~0UL };
    CpHotPages *last = cp_hot_new(128);

    /* The block has been plugged in, or has grown, since. */
    set_bit(64, last->changed);
    set_bit(64, last->unprotected);
    g_assert_cmpuint(cp_hot_predict(last, &block, dirty, 99, NULL), ==, 0);
    g_assert_cmpuint(cp_hot_predict(NULL, &block, dirty, 99, NULL), ==, 0);
    g_assert_true(cp_hot_unprotected(last, 64));
    g_assert_false(cp_hot_unprotected(last, 65));
    g_assert_false(cp_hot_unprotected(last, 1 << 20));
    g_assert_false(cp_hot_unprotected(NULL, 64));
    cp_hot_free(last);
}

/* At 1 us a page, three quarters of 2 ms are 1,500 pages. */
static const CpHotCosts plain = {
    .copy_ns = 1000, .fault_ns = 4000, .short_us = 2000, .long_us = 40000,
    .most = UINT64_MAX,
};

static void test_allowance(void)
{
    CpHotCosts cramped = plain;

    g_assert_cmpuint(cp_hot_allowance(1000, &plain), ==, 1000);
    g_assert_cmpuint(cp_hot_allowance(6000, &plain), ==, 1500);
    g_assert_cmpuint(cp_hot_allowance(6004, &plain), ==, 0);
    cramped.most = 700;
    g_assert_cmpuint(cp_hot_allowance(1000, &cramped), ==, 700);
}

static void test_long_pause(void)
{
    CpHotCosts costs = plain;

    /* It saves 30 ms, which is 3% of a second. */
    costs.interval_us = 1000000;
    g_assert_cmpuint(cp_hot_allowance(10000, &costs), ==, 0);
    costs.interval_us = 990000;
    g_assert_cmpuint(cp_hot_allowance(10000, &costs), ==, 10000);
    g_assert_cmpuint(cp_hot_allowance(50000, &costs), ==, 30000);

    /* Where a fault is cheaper than a copy, it never pays. */
    costs.interval_us = 1000;
    costs.fault_ns = 100;
    g_assert_cmpuint(cp_hot_allowance(10000, &costs), ==, 0);
}

/* Each checkpoint finds another page changed. */
static void test_look_back(void)
{
    const unsigned long dirty[2] = { ~0UL };
    CpHotCosts costs = plain;
    CpHotPages *last = NULL;

    for (int i = 0; i < 10; i++) {
        CpHotPages *seen = cp_hot_new(192);

        set_bit(64 + i, seen->changed);
        cp_hot_follow(seen, last);
        g_clear_pointer(&last, cp_hot_free);
        last = seen;
    }
    /* The faults of 1,000 pages take half of this. */
    costs.interval_us = 8000;
    cp_hot_look_back(last, 1000, &costs);
    g_assert_cmpuint(cp_hot_predict(last, &block, dirty, 99, NULL), ==, 1);
    cp_hot_look_back(last, 1001, &costs);
    g_assert_cmpuint(cp_hot_predict(last, &block, dirty, 99, NULL), ==, 6);
    cp_hot_free(last);
}

static void register_tests(void)
{
    g_test_add_func("/hot-pages/are-dirty-and-changed-before", test_predict);
    g_test_add_func("/hot-pages/none-without-a-history", test_unknown);
    g_test_add_func("/hot-pages/as-many-as-pay", test_allowance);
    g_test_add_func("/hot-pages/a-long-pause-has-to-pay", test_long_pause);
    g_test_add_func("/hot-pages/of-a-guest-slowed-by-faults", test_look_back);
}

libqos_init(register_tests);
