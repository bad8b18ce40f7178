/*
 * Predicting hot pages
 *
 * A page is hot if it is dirty now and its contents changed last time.  The log
 * cannot tell when an unprotected page cools down, but the store does: it finds
 * the page as it was.  So a wrong guess costs one copy, where a right one saves
 * a fault of ten times that, and no page needs protecting just as a sample.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bitmap.h"
#include "qemu/timer.h"
#include "capture.h"

/* What the first write to a protected page costs the guest, roughly. */
#define FAULT_NS 3000

struct CpHeat {
    uint64_t limit;
    unsigned long *changed;
    unsigned long *unprotected;
};

CpHeat *cp_heat_new(uint64_t limit)
{
    CpHeat *heat = g_new(CpHeat, 1);

    *heat = (CpHeat) { limit, bitmap_new(limit), bitmap_new(limit) };
    return heat;
}

void cp_heat_free(CpHeat *heat)
{
    g_free(heat->changed);
    g_free(heat->unprotected);
    g_free(heat);
}

void cp_heat_note_changed(CpHeat *heat, uint64_t page)
{
    set_bit(page, heat->changed);
}

void cp_heat_note_unprotected(CpHeat *heat, uint64_t page)
{
    set_bit(page, heat->unprotected);
}

bool cp_heat_unprotected(const CpHeat *last, uint64_t page)
{
    return last && page < last->limit && test_bit(page, last->unprotected);
}

uint64_t cp_heat_predict(const CpHeat *last, const CpRamBlock *block,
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

uint64_t cp_heat_allowance(uint64_t predicted, int64_t copy_ns,
                           int64_t max_pause_us, int64_t interval_us)
{
    uint64_t fit = max_pause_us * SCALE_US * 3 / 4 / MAX(copy_ns, 1);

    /* A long pause is better than a guest that does little but fault. */
    if (interval_us && predicted * FAULT_NS > interval_us * SCALE_US / 2) {
        return predicted;
    }
    /* Saving only a few of the faults is not worth a longer pause. */
    return fit < predicted / 4 ? 0 : MIN(fit, predicted);
}
