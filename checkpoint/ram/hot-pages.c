/*
 * Predicting hot pages
 *
 * A page is hot if it is dirty now and its contents changed last time.  The log
 * cannot tell when an unprotected page cools down, but the store does: it finds
 * the page as it was.  So a wrong guess costs one copy, where a right one saves
 * a fault, and no page needs protecting just as a sample.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bitmap.h"
#include "qemu/timer.h"
#include "capture.h"

/* A long pause has to save the guest this much of its time. */
#define LONG_PAUSE_PERCENT 3
/* No page is made hot unless one in this many of those predicted can be. */
#define LEAST_SAVING 4
/* Changes are remembered for between this many checkpoints and twice that. */
#define GENERATION 4

CpHotPages *cp_hot_new(uint64_t limit)
{
    CpHotPages *seen = g_new(CpHotPages, 1);

    *seen = (CpHotPages) { limit, bitmap_new(limit), bitmap_new(limit) };
    return seen;
}

void cp_hot_free(CpHotPages *seen)
{
    g_free(seen->changed);
    g_free(seen->unprotected);
    g_free(seen->lately);
    g_free(seen->earlier);
    g_free(seen);
}

void cp_hot_follow(CpHotPages *seen, CpHotPages *last)
{
    if (last && last->limit == seen->limit) {
        bool full = last->age == GENERATION;
        unsigned long **earlier = full ? &last->lately : &last->earlier;

        seen->earlier = g_steal_pointer(earlier);
        seen->lately = g_steal_pointer(&last->lately);
        seen->age = full ? 0 : last->age;
    }
    seen->earlier = seen->earlier ?: bitmap_new(seen->limit);
    seen->lately = seen->lately ?: bitmap_new(seen->limit);
    bitmap_or(seen->lately, seen->lately, seen->changed, seen->limit);
    seen->age++;
}

void cp_hot_look_back(CpHotPages *last, uint64_t dirty, const CpHotCosts *costs)
{
    if (last && costs->interval_us && costs->long_us > costs->short_us &&
        dirty * costs->fault_ns / SCALE_US > costs->interval_us / 2) {
        bitmap_or(last->changed, last->lately, last->earlier, last->limit);
    }
}

bool cp_hot_unprotected(const CpHotPages *last, uint64_t page)
{
    return last && page < last->limit && test_bit(page, last->unprotected);
}

uint64_t cp_hot_predict(const CpHotPages *last, const CpRamBlock *block,
                        const unsigned long *dirty, uint64_t most,
                        unsigned long *hot)
{
    uint64_t count = 0;

    if (!last || block->first + block->pages > last->limit) {
        return 0;
    }
    for (uint64_t i = 0; i < BITS_TO_LONGS(block->pages); i++) {
        unsigned long word = dirty[i] &
                             last->changed[BIT_WORD(block->first) + i];

        if (word && count + ctpopl(word) <= most) {
            count += ctpopl(word);
            if (hot) {
                hot[i] = word;
            }
        }
    }
    return count;
}

uint64_t cp_hot_allowance(uint64_t predicted, const CpHotCosts *costs)
{
    int64_t saving_us = (costs->fault_ns - costs->copy_ns) *
                        (int64_t)predicted / SCALE_US;
    bool worth_it = costs->interval_us &&
                    saving_us > costs->interval_us * LONG_PAUSE_PERCENT / 100;
    int64_t us = worth_it ? costs->long_us : costs->short_us;
    uint64_t fit = MIN(costs->most, us * SCALE_US * CP_HOT_SHARE_PERCENT / 100 /
                                    MAX(costs->copy_ns, 1));

    return fit < predicted / LEAST_SAVING ? 0 : MIN(fit, predicted);
}
