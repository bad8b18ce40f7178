/*
 * hold-output: packets leave once no recovery can undo them
 *
 * A recovery goes back to the older of the two newest checkpoints.  So a packet
 * waits for the first checkpoint after it, which knows that it was sent, and
 * then for one more.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "cp/checkpoint/engine/capture.h"
#include "net/net.h"
#include "net/vhost_net.h"
#include "qapi/error.h"
#include "qemu/iov.h"
#include "qemu/units.h"
#include "system/runstate.h"

#define HOLD_MAX (64 * MiB)
#define NOT_YET INT64_MAX

typedef struct Packet {
    NetClientState *sender;
    unsigned flags;
    int64_t known_from; /* the id of the first checkpoint after it */
    size_t size;
    uint8_t data[];
} Packet;

static struct {
    bool on;
    bool releasing;
    GQueue packets; /* the oldest first */
    GList *frozen; /* the last of them at the instant of this capture */
    size_t bytes;
    int64_t dropped;
    int64_t floor;
} hold;

bool cp_hold_check(Error **errp)
{
    NetClientState *nc;

    QTAILQ_FOREACH(nc, &net_clients, next) {
        if (nc->peer && get_vhost_net(nc)) {
            error_setg(errp, "hold-output cannot see the packets of '%s'; "
                       "start it without vhost", nc->name);
            return false;
        }
    }
    return true;
}

void cp_hold_start(void)
{
    hold.on = true;
    hold.dropped = 0;
    hold.floor = NOT_YET;
}

int64_t cp_hold_floor(void)
{
    return hold.on ? hold.floor : 0;
}

bool cp_hold_packet(NetClientState *sender, unsigned flags,
                    const struct iovec *iov, int iovcnt)
{
    size_t size;
    Packet *packet;

    if (!hold.on || hold.releasing ||
        sender->info->type != NET_CLIENT_DRIVER_NIC) {
        return false;
    }
    size = iov_size(iov, iovcnt);
    if (hold.bytes + sizeof(*packet) + size > HOLD_MAX) {
        hold.dropped++;
        return true;
    }
    packet = g_malloc(sizeof(*packet) + size);
    *packet = (Packet) { sender, flags, NOT_YET, size };
    iov_to_buf(iov, iovcnt, 0, packet->data, size);
    g_queue_push_tail(&hold.packets, packet);
    hold.bytes += sizeof(*packet) + size;
    return true;
}

static void packet_free(Packet *packet)
{
    hold.bytes -= sizeof(*packet) + packet->size;
    g_free(packet);
}

static bool still_plugged(NetClientState *sender)
{
    NetClientState *nc;

    QTAILQ_FOREACH(nc, &net_clients, next) {
        if (nc == sender) {
            return nc->info->type == NET_CLIENT_DRIVER_NIC;
        }
    }
    return false;
}

static bool is_hub_port(NetClientState *nc)
{
    return nc && nc->info->type == NET_CLIENT_DRIVER_HUBPORT;
}

/* A stopped VM's packets are only queued, and QEMU may be about to exit. */
static void push_out(NetClientState *peer)
{
    NetClientState *nc;

    qemu_flush_queued_packets(peer);
    QTAILQ_FOREACH(nc, &net_clients, next) {
        if (is_hub_port(peer) && is_hub_port(nc->peer) &&
            nc->info->type != NET_CLIENT_DRIVER_NIC) {
            qemu_flush_queued_packets(nc);
        }
    }
}

static void release_up_to(int64_t id)
{
    Packet *p;

    while ((p = g_queue_peek_head(&hold.packets)) && p->known_from <= id) {
        g_queue_pop_head(&hold.packets);
        hold.floor = MAX(hold.floor, p->known_from);
        hold.releasing = true;
        if (still_plugged(p->sender)) {
            (p->flags & QEMU_NET_PACKET_FLAG_RAW ? qemu_send_packet_raw
                                                 : qemu_send_packet)
                (p->sender, p->data, p->size);
            if (p->sender->peer && !runstate_is_running()) {
                push_out(p->sender->peer);
            }
        }
        hold.releasing = false;
        packet_free(p);
    }
}

void cp_hold_recovered(int64_t id)
{
    Packet *p;

    while ((p = g_queue_peek_tail(&hold.packets)) && p->known_from > id) {
        packet_free(g_queue_pop_tail(&hold.packets));
    }
}

void cp_hold_loaded(int64_t id)
{
    cp_hold_recovered(CP_NO_ID);
    hold.frozen = NULL;
    hold.floor = id == CP_NO_ID ? NOT_YET : id;
}

CpHoldInfo *cp_hold_info(void)
{
    CpHoldInfo info = { hold.packets.length, hold.dropped };

    return hold.on ? g_memdup2(&info, sizeof(info)) : NULL;
}

static bool hold_check(Error **errp)
{
    return !hold.on || cp_hold_check(errp);
}

static bool hold_freeze(void *opaque, Error **errp)
{
    hold.frozen = hold.packets.tail;
    return true;
}

static void hold_end(void *opaque, bool committed)
{
    const CpCapture *cap = opaque;
    const CpManifest *manifest = cap->manifest;

    /* No recovery goes back to a crash, so it makes no packet safe. */
    if (!committed || !hold.on || cap->machine->crash) {
        return;
    }
    for (GList *l = hold.frozen;
         l && ((Packet *)l->data)->known_from == NOT_YET; l = l->prev) {
        ((Packet *)l->data)->known_from = manifest->id;
    }
    /* Until now, packets left at once. */
    if (hold.floor == NOT_YET) {
        hold.floor = manifest->id;
    }
    release_up_to(manifest->parent);
}

static void hold_stop(void)
{
    release_up_to(NOT_YET);
    hold.on = false;
}

const CpCaptureOps cp_capture_hold = {
    .check = hold_check,
    .freeze = hold_freeze,
    .end = hold_end,
    .stop = hold_stop,
};
