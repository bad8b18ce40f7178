/*
 * Keeping a drive's I/O limits in force under checkpoints
 *
 * A pause drains the disks, which lets all requests that wait for a limit
 * through at once.  QEMU counts them, so later requests wait that much longer,
 * but the next pause would let those through as well.  So while requests wait,
 * the next pause is put off until the limit has made up for the last one.
 *
 * A capture also drains a disk as it attaches its reader and as it detaches it,
 * and requests may arrive just then.  Once a drain has added to a debt, the
 * capture waits even if the queue looks empty.  So a drive is never ahead of
 * its limit by more than three queues of requests.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "block/throttle-groups.h"
#include "cp/checkpoint/engine/capture.h"
#include "system/block-backend.h"

/* Slack for the rounding errors of the throttle's floating-point buckets */
#define ROUNDING_NS (10 * SCALE_US)

/* The session's "debts" has one for each throttle group, by its name. */
typedef struct Debt {
    int64_t paid_at; /* when the last drain's requests are made up for */
    bool piled_up; /* that drain added to an earlier debt */
} Debt;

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

/* What the group of @tgm has yet to make up for, or NULL. */
static Debt *unpaid_debt(ThrottleGroupMember *tgm)
{
    GHashTable *debts = cp_session_get("debts");
    Debt *debt = debts ? g_hash_table_lookup(debts,
                                             throttle_group_get_name(tgm))
                       : NULL;

    if (!debt) {
        return NULL;
    }
    /* Setting new limits cancels the debt. */
    debt->paid_at = MIN(debt->paid_at, within_limits_at(tgm));
    return qemu_clock_get_ns(tgm->throttle_timers.clock_type) < debt->paid_at
           ? debt : NULL;
}

static void note_debts(void *unused)
{
    g_autoptr(GPtrArray) members = throttled();
    GHashTable *noted = g_hash_table_new_full(g_str_hash, g_str_equal, g_free,
                                              g_free);

    FOR_EACH_POINTER(ThrottleGroupMember, tgm, members) {
        const Debt *old = unpaid_debt(tgm);
        Debt debt = { within_limits_at(tgm) };

        debt.piled_up = old && (old->piled_up ||
                                debt.paid_at > old->paid_at + ROUNDING_NS);
        g_hash_table_insert(noted, g_strdup(throttle_group_get_name(tgm)),
                            g_memdup2(&debt, sizeof(debt)));
    }
    cp_session_set("debts", noted, (GDestroyNotify)g_hash_table_unref);
}

static bool too_soon(void)
{
    g_autoptr(GPtrArray) members = throttled();

    FOR_EACH_POINTER(ThrottleGroupMember, tgm, members) {
        const Debt *debt = unpaid_debt(tgm);

        if (debt && (debt->piled_up ||
                     qatomic_read(&tgm->pending_reqs[THROTTLE_READ]) ||
                     qatomic_read(&tgm->pending_reqs[THROTTLE_WRITE]))) {
            return true;
        }
    }
    return false;
}

static void *throttling_prepare(CpCapture *cap, Error **errp)
{
    note_debts(NULL);
    return cap;
}

static void throttling_end(void *unused, bool committed)
{
    note_debts(NULL);
}

const CpCaptureOps cp_capture_throttling = {
    .too_soon = too_soon,
    .prepare = throttling_prepare,
    .thaw = note_debts,
    .end = throttling_end,
};
