/*
 * How much of a pause is left for copying
 *
 * Stopping the vCPUs and saving the devices take about as long in each pause,
 * so the last few show what the next will need.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

/* Without a max-pause from the user, a pause may take this long if it pays. */
#define LONGEST_PAUSE_US 50000
/* The rest is for what the guest dirties at the last moment, and for jitter. */
#define PLANNED_PERCENT 75
/* Copying gets this much even if the other work leaves nothing. */
#define LEAST_PERCENT 10
#define LEAST_OVERHEAD_US 500
#define SAMPLES 5

typedef struct Overheads {
    int64_t us[SAMPLES];
    unsigned count;
} Overheads;

static Overheads *overheads(void)
{
    return cp_session_get("overheads") ?:
           cp_session_set("overheads", g_new0(Overheads, 1), g_free);
}

static int compare_times(const void *a, const void *b)
{
    return (*(int64_t *)a > *(int64_t *)b) - (*(int64_t *)a < *(int64_t *)b);
}

static int64_t left_of(int64_t pause_us)
{
    Overheads sorted = *overheads();

    qsort(sorted.us, SAMPLES, sizeof(sorted.us[0]), compare_times);
    return MAX(pause_us * PLANNED_PERCENT / 100 -
               MAX(sorted.us[SAMPLES / 2], LEAST_OVERHEAD_US),
               pause_us * LEAST_PERCENT / 100);
}

void cp_budget_plan(CpCapture *cap)
{
    cap->freeze_us = left_of(cap->max_pause_us);
    cap->longest_freeze_us = cp_session()->status->has_max_pause
                             ? cap->freeze_us : left_of(LONGEST_PAUSE_US);
}

void cp_budget_note_pause(const CpCapture *cap)
{
    Overheads *seen = overheads();

    seen->us[seen->count++ % SAMPLES] = cap->manifest->pause_us -
                                        cap->copied_us;
}
