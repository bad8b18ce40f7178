/*
 * Choosing the frames that a link loses
 *
 * With a seed, the choice is a hash of the seed, the frame's two addresses, and
 * how many frames have had these addresses before.  One sequence of random
 * numbers for the whole link would not repeat: the host decides in which order
 * the frames of different senders arrive.  Nor would one for each sender, since
 * the host also decides how soon a LAN stops flooding frames for other ends.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/error-report.h"
#include "qemu/xxhash.h"
#include "internal.h"

#define FLOWS_MAX 65536

/* The frames from one address to another */
typedef struct Flow {
    uint64_t from, to;
    uint64_t count;
    /* The sender may reach a checkpoint's instant before we do. */
    int64_t epoch; /* of its last frame */
    uint64_t before_epoch; /* how many were of earlier epochs */
    uint64_t saved; /* during a capture: how many were sent before it */
} Flow;

struct CpLoss {
    uint64_t seed;
    GHashTable *flows;
};

static guint flow_hash(const void *key)
{
    const Flow *flow = key;

    return qemu_xxhash4(flow->from, flow->to);
}

static gboolean flow_equal(const void *a, const void *b)
{
    const Flow *one = a, *other = b;

    return one->from == other->from && one->to == other->to;
}

CpLoss *cp_loss_new(uint64_t seed)
{
    CpLoss *loss = g_new(CpLoss, 1);

    loss->seed = seed;
    loss->flows = g_hash_table_new_full(flow_hash, flow_equal, g_free, NULL);
    return loss;
}

void cp_loss_free(CpLoss *loss)
{
    g_hash_table_unref(loss->flows);
    g_free(loss);
}

/* NULL if it is new, and there are too many. */
static Flow *get_flow(CpLoss *loss, uint64_t from, uint64_t to)
{
    Flow key = { .from = from, .to = to };
    Flow *flow = g_hash_table_lookup(loss->flows, &key);

    if (!flow && g_hash_table_size(loss->flows) < FLOWS_MAX) {
        flow = g_memdup2(&key, sizeof(key));
        g_hash_table_add(loss->flows, flow);
    }
    return flow;
}

uint32_t cp_loss_draw(CpLoss *loss, const uint8_t *frame, int64_t epoch,
                      bool saved)
{
    Flow *flow = get_flow(loss, cp_mac_number(frame + ETH_ALEN),
                          cp_mac_number(frame));

    if (!flow) {
        warn_report_once("A link has seen more than %d pairs of addresses; "
                         "its seed does not apply to further ones", FLOWS_MAX);
        return g_random_int_range(0, CP_PPM);
    }
    if (epoch != flow->epoch) {
        flow->epoch = epoch;
        flow->before_epoch = flow->count;
    }
    flow->saved += saved;
    return qemu_xxhash64_4(loss->seed, flow->from, flow->to, flow->count++) %
           CP_PPM;
}

void cp_loss_freeze(CpLoss *loss, int64_t epoch)
{
    GHashTableIter iter;
    Flow *flow;

    g_hash_table_iter_init(&iter, loss->flows);
    while (g_hash_table_iter_next(&iter, (void **)&flow, NULL)) {
        flow->saved = epoch && flow->epoch >= epoch ? flow->before_epoch
                                                    : flow->count;
    }
}

void cp_loss_save(CpLoss *loss, GVariantBuilder *flows)
{
    GHashTableIter iter;
    Flow *flow;

    g_hash_table_iter_init(&iter, loss->flows);
    while (g_hash_table_iter_next(&iter, (void **)&flow, NULL)) {
        g_variant_builder_add(flows, "(ttt)", flow->from, flow->to,
                              flow->saved);
    }
}

void cp_loss_load(CpLoss *loss, GVariantIter *flows)
{
    uint64_t from, to, count;
    Flow *flow;

    g_hash_table_remove_all(loss->flows);
    while (flows && g_variant_iter_next(flows, "(ttt)", &from, &to, &count) &&
           (flow = get_flow(loss, from, to))) {
        flow->count = flow->before_epoch = count;
    }
}
