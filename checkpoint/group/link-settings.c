/*
 * Changing a link's delay, bandwidth and loss, and cutting it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/timer.h"
#include "internal.h"

#define DELAY_MAX_US (3600 * 1000000ULL)
/* More than a full queue needs at one bit a second */
#define WAIT_MAX_NS 1e18

bool cp_link_settings_check(const CpLinkSettings *settings, Error **errp)
{
    if (settings->delay_us > DELAY_MAX_US || settings->loss_ppm > CP_PPM) {
        error_setg(errp, "A link's delay-us is at most an hour, and its "
                   "loss-ppm at most %d", CP_PPM);
        return false;
    }
    return true;
}

/* When what would have passed the bandwidth limit @at passes the new one */
static int64_t repace(int64_t at, int64_t now, uint64_t old, uint64_t new)
{
    if (at <= now || old == new) {
        return at;
    }
    return now + (int64_t)(new ? MIN(((double)at - now) * old / new,
                                     WAIT_MAX_NS) : 0);
}

/*
 * The frames in flight are timed anew.  None overtakes another, so otherwise
 * those from a slow link would hold up all later ones after it is mended.
 */
void cp_link_change(CpLink *link, const CpLinkSettings *new)
{
    int64_t now = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL);
    CpLinkSettings old = link->settings;

    link->settings = *new;
    if (new->down) {
        link->counts.lost += link->frames.length;
        cp_link_clear(link);
        return;
    }
    for (GList *f = link->frames.head; f; f = f->next) {
        CpFrame *frame = f->data;

        frame->due_ns = repace(frame->due_ns - cp_link_delay_ns(&old), now,
                               old.bandwidth, new->bandwidth) +
                        cp_link_delay_ns(new);
    }
    link->busy_until_ns = repace(link->busy_until_ns, now, old.bandwidth,
                                 new->bandwidth);
    timer_mod(link->due, 0);
}

CpLinkSettings *cp_link_set(const CpSetLinkOptions *opts, Error **errp)
{
    CpLink *link = cp_link_find(opts->id, errp);
    CpLinkSettings new;

    if (!link) {
        return NULL;
    }
    new = link->settings;
    new.delay_us = opts->has_delay_us ? opts->delay_us : new.delay_us;
    new.bandwidth = opts->has_bandwidth ? opts->bandwidth : new.bandwidth;
    new.loss_ppm = opts->has_loss_ppm ? opts->loss_ppm : new.loss_ppm;
    new.down = opts->has_down ? opts->down : new.down;
    if (!cp_link_settings_check(&new, errp)) {
        return NULL;
    }
    cp_link_change(link, &new);
    return g_memdup2(&new, sizeof(new));
}
