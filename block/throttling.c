/*
 * Keeping a drive's I/O limits in force under checkpoints
 *
 * A pause drains the disks, which lets all requests that wait for a limit
 * through at once.  QEMU counts them, so later requests wait that much longer,
 * but the next pause would let those through as well.  So while requests wait,
 * the next pause is put off until the limit has made up for the last one.  A
 * drive is then never ahead of its limit by more than one queue of requests.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "block/throttle-groups.h"
#include "checkpoint/capture.h"
#include "system/block-backend.h"

/* A throttle group's name -> when the last pause's requests are made up for */
static GHashTable *paid_at;

/* Limits are set on a drive with throttling.*, or by a filter node. */
static GPtrArray *throttled(void)
{
    GPtrArray *members = g_ptr_array_new();

    GLOBAL_STATE_CODE();
    for (BlockBackend *blk = blk_all_next(NULL); blk; blk = blk_all_next(blk)) {
        ThrottleGroupMember *tgm = &blk_get_public(blk)->throttle_group_member;

        if (tgm->throttle_state) {
            g_ptr_array_add(members, tgm);
        }
    }
    for (BlockDriverState *bs = bdrv_next_all_states(NULL); bs;
         bs = bdrv_next_all_states(bs)) {
        if (!g_strcmp0(bdrv_get_format_name(bs), "throttle")) {
            g_ptr_array_add(members, bs->opaque);
        }
    }
    return members;
}

/* When the group will be within its limits again, if no more requests come. */
static int64_t within_limits_at(ThrottleGroupMember *tgm)
{
    ThrottleConfig config;
    int64_t wait = 0;

    throttle_group_get_config(tgm, &config);
    for (int i = 0; i < BUCKETS_COUNT; i++) {
        wait = MAX(wait, throttle_compute_wait(&config.buckets[i]));
    }
    return qatomic_read_i64(&tgm->throttle_state->previous_leak) + wait;
}

static void forget_debts(void)
{
    g_clear_pointer(&paid_at, g_hash_table_unref);
}

static void note_debts(void *unused)
{
    g_autoptr(GPtrArray) members = throttled();

    forget_debts();
    paid_at = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
    for (unsigned i = 0; i < members->len; i++) {
        ThrottleGroupMember *tgm = members->pdata[i];
        int64_t when = within_limits_at(tgm);

        g_hash_table_insert(paid_at, g_strdup(throttle_group_get_name(tgm)),
                            g_memdup2(&when, sizeof(when)));
    }
}

static bool in_debt(ThrottleGroupMember *tgm)
{
    int64_t *when = g_hash_table_lookup(paid_at, throttle_group_get_name(tgm));

    if (!when) {
        return false;
    }
    /* Setting new limits cancels the debt. */
    *when = MIN(*when, within_limits_at(tgm));
    return qemu_clock_get_ns(tgm->throttle_timers.clock_type) < *when;
}

static bool too_soon(void)
{
    g_autoptr(GPtrArray) members = throttled();

    for (unsigned i = 0; paid_at && i < members->len; i++) {
        ThrottleGroupMember *tgm = members->pdata[i];

        if (in_debt(tgm) &&
            (qatomic_read(&tgm->pending_reqs[THROTTLE_READ]) ||
             qatomic_read(&tgm->pending_reqs[THROTTLE_WRITE]))) {
            return true;
        }
    }
    return false;
}

const CpCaptureOps cp_capture_throttling = {
    .too_soon = too_soon,
    .thaw = note_debts,
    .stop = forget_debts,
};
