/*
 * Which timeline of its group a member is on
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

/* A peer's message that it has stopped may come after the command to load. */
#define PEER_PAUSE_TIMEOUT_US G_USEC_PER_SEC

static CpTimeline timeline;
static int64_t last_run;
static bool paused;
static bool still_off;
static bool grouped; /* it has taken or loaded a group's checkpoint */

const CpTimeline *cp_timeline(void)
{
    return &timeline;
}

CpMemberState cp_timeline_state(void)
{
    return (CpMemberState) {
        .origin = timeline.origin, .generation = timeline.generation,
        .last_run = last_run, .paused = paused,
    };
}

static void tell_peers(void)
{
    FOR_EACH_LINK(link) {
        for (unsigned i = 0; i < link->peers->len; i++) {
            cp_peer_send_state(link->peers->pdata[i]);
        }
    }
}

void cp_timeline_heard(const CpMemberState *peer)
{
    if (peer->last_run > last_run) {
        last_run = peer->last_run;
        tell_peers();
    }
}

static void run_state_changed(void *unused, bool running, RunState state)
{
    if (running) {
        last_run = MAX(last_run, timeline.generation);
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
    /* Anything but the group's checkpoint gets an origin that no peer has. */
    timeline = (CpTimeline) {
        .origin = of_group ? manifest->id << 32 | manifest->uid
                           : -1 - (int64_t)g_random_int(),
        .generation = last_run + 1,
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
    last_run = MAX(last_run, epoch);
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
    int64_t deadline = g_get_monotonic_time() + PEER_PAUSE_TIMEOUT_US;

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
