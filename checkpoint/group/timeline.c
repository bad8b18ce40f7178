/*
 * Which run of its group a member belongs to
 *
 * The checkpoint that was loaded does not tell that, since one member may load
 * it again after all have run on from it.  So each load also has a generation:
 * one more than the latest in which any member has run.  Members hear of that
 * from their peers and through the epochs of their checkpoints, so those of a
 * paused group all choose the same, however often each of them loads.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "qapi/error.h"
#include "system/runstate.h"
#include "internal.h"

/* A peer's word that it has stopped may come after the command to load. */
#define WORD_US G_USEC_PER_SEC

static CpTimeline timeline;
static int64_t spent;
static bool paused;
static bool still_off;
static bool grouped; /* it has had a part in a group's checkpoint */

const CpTimeline *cp_timeline(void)
{
    return &timeline;
}

int64_t cp_timeline_spent(void)
{
    return spent;
}

CpStanding cp_timeline_standing(void)
{
    return (CpStanding) { timeline.origin, timeline.generation, spent, paused };
}

static void tell_peers(void)
{
    FOR_EACH_LINK(link) {
        for (unsigned i = 0; i < link->peers->len; i++) {
            cp_peer_tell(link->peers->pdata[i]);
        }
    }
}

void cp_timeline_heard(const CpStanding *peer)
{
    if (peer->spent > spent) {
        spent = peer->spent;
        tell_peers();
    }
}

static void run_state_changed(void *unused, bool running, RunState state)
{
    if (running) {
        spent = MAX(spent, timeline.generation);
        still_off = false;
    }
    if (!cp_in_pause) {
        paused = !running;
        tell_peers();
    }
}

void cp_timeline_follow(void)
{
    static VMChangeStateEntry *handler;

    if (!handler) {
        paused = !runstate_is_live(runstate_get());
        handler = qemu_add_vm_change_state_handler(run_state_changed, NULL);
    }
}

void cp_timeline_loaded(const CpManifest *manifest, bool powered_off)
{
    bool of_group = manifest && manifest->member;

    /* What a VM loads before it joins a group is just its way to boot. */
    if (!of_group && !grouped) {
        return;
    }
    grouped = true;
    still_off = powered_off;
    timeline = (CpTimeline) {
        .origin = of_group ? manifest->id << 32 | manifest->uid
                           : -1 - (int64_t)g_random_int(),
        .generation = spent + 1,
    };
    cp_timeline_follow();
    tell_peers();
}

bool cp_timeline_still_off(void)
{
    return still_off;
}

void cp_timeline_takes_part(int64_t epoch)
{
    grouped = true;
    spent = MAX(spent, epoch);
    timeline.first_freeze = timeline.first_freeze ?: epoch;
}

void cp_timeline_committed(int64_t epoch)
{
    timeline.first_commit = timeline.first_commit ?: epoch;
}

bool cp_timeline_linked(const CpManifest *loading)
{
    g_autoptr(CpLinkInfoList) links = cp_links_info();

    for (CpLinkInfoList *l = links; l; l = l->next) {
        if (l->value->peers) {
            return grouped || (loading && loading->member);
        }
    }
    return false;
}

bool cp_timeline_peers_paused(Error **errp)
{
    int64_t deadline = g_get_monotonic_time() + WORD_US;
    FOR_EACH_LINK(link) {
        for (unsigned i = 0; i < link->peers->len; i++) {
            if (!cp_peer_await_pause(link->peers->pdata[i], deadline)) {
                error_setg(errp, "a peer on link '%s' is running",
                           link->nc.name);
                return false;
            }
        }
    }
    return true;
}
