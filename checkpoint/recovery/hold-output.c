/*
 * hold-output: packets leave once no recovery can undo them
 *
 * A recovery goes back to the older of the two newest checkpoints.  So a packet
 * waits for the first checkpoint after it, in which the guest has already sent
 * it, and then for one more.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/capture.h"
#include "net/net.h"
#include "net/vhost_net.h"
#include "qapi/error.h"
#include "qemu/iov.h"
#include "system/runstate.h"
#include "internal.h"

#define QUEUE_MAX (64 * MiB)
#define NOT_YET INT64_MAX

typedef struct Packet {
    NetClientState *sender;
    unsigned flags;
    int64_t known_from; /* the id of the first checkpoint after it */
    size_t size;
    uint8_t data[];
} Packet;

typedef struct Output {
    bool releasing;
    GQueue packets; /* the oldest first */
    GList *frozen; /* the last of them at the instant of this capture */
    size_t bytes;
    int64_t dropped;
    int64_t floor; /* see cp_hold_output_floor() */
} Output;

/* NULL while hold-output is off. */
static Output *output(void)
{
    return cp_session_get("hold-output");
}

bool cp_hold_output_check(Error **errp)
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

int64_t cp_hold_output_floor(void)
{
    return output() ? output()->floor : 0;
}

bool cp_hold_output_packet(NetClientState *sender, unsigned flags,
                           const struct iovec *iov, int iovcnt)
{
    Output *out = output();
    Packet *packet;
    size_t size;

    if (!out || out->releasing || sender->info->type != NET_CLIENT_DRIVER_NIC) {
        return false;
    }
    size = iov_size(iov, iovcnt);
    if (out->bytes + sizeof(*packet) + size > QUEUE_MAX) {
        out->dropped++;
        return true;
    }
    packet = g_malloc(sizeof(*packet) + size);
    *packet = (Packet) { sender, flags, NOT_YET, size };
    iov_to_buf(iov, iovcnt, 0, packet->data, size);
    g_queue_push_tail(&out->packets, packet);
    out->bytes += sizeof(*packet) + size;
    return true;
}

static void packet_free(Output *out, Packet *packet)
{
    out->bytes -= sizeof(*packet) + packet->size;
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

/* QEMU only queues a stopped VM's packets, and may exit before it resumes. */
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

static void send_packet(Packet *p)
{
    if (p->flags & QEMU_NET_PACKET_FLAG_RAW) {
        qemu_send_packet_raw(p->sender, p->data, p->size);
    } else {
        qemu_send_packet(p->sender, p->data, p->size);
    }
    if (p->sender->peer && !runstate_is_running()) {
        push_out(p->sender->peer);
    }
}

static void release_up_to(Output *out, int64_t id)
{
    Packet *p;

    while ((p = g_queue_peek_head(&out->packets)) && p->known_from <= id) {
        g_queue_pop_head(&out->packets);
        out->floor = MAX(out->floor, p->known_from);
        out->releasing = true;
        if (still_plugged(p->sender)) {
            send_packet(p);
        }
        out->releasing = false;
        packet_free(out, p);
    }
}

static void release_all(void *out)
{
    release_up_to(out, NOT_YET);
    g_free(out);
}

void cp_hold_output_start(void)
{
    cp_session_set("hold-output", g_new0(Output, 1), release_all);
    output()->floor = NOT_YET;
}

static void release_before(void *opaque)
{
    const CpManifest *manifest = opaque;

    release_up_to(output(), manifest->parent);
}

void coroutine_fn cp_hold_output_taken(CpManifest *manifest)
{
    Output *out = output();

    /* Older checkpoints are from before hold-output, so none may be used. */
    if (out && out->floor == NOT_YET) {
        out->floor = manifest->id;
    }
    /* Back ends and filters do not expect to be called in a coroutine. */
    if (out && out->packets.head) {
        cp_co_call(release_before, manifest);
    }
}

void cp_hold_output_recovered(int64_t id)
{
    Output *out = output();
    Packet *p;

    while (out && (p = g_queue_peek_tail(&out->packets)) &&
           p->known_from > id) {
        packet_free(out, g_queue_pop_tail(&out->packets));
    }
}

void cp_hold_output_restart(int64_t id)
{
    if (output()) {
        cp_hold_output_recovered(CP_NO_ID);
        output()->frozen = NULL;
        output()->floor = id == CP_NO_ID ? NOT_YET : id;
    }
}

void cp_hold_output_status(CpStatus *status)
{
    if (output()) {
        status->held = g_new(CpHoldInfo, 1);
        status->held->packets = output()->packets.length;
        status->held->dropped = output()->dropped;
    }
}

static bool output_check(Error **errp)
{
    return !output() || cp_hold_output_check(errp);
}

static bool output_freeze(void *opaque, Error **errp)
{
    if (output()) {
        output()->frozen = output()->packets.tail;
    }
    return true;
}

static void output_end(void *opaque, bool committed)
{
    const CpCapture *cap = opaque;
    Output *out = output();

    /* No recovery goes back to the checkpoint of a crash, so it is ignored. */
    if (!committed || !out || cap->for_inspection) {
        return;
    }
    /* If its sync fails, any later checkpoint stands in for it. */
    for (GList *l = out->frozen;
         l && ((Packet *)l->data)->known_from == NOT_YET; l = l->prev) {
        ((Packet *)l->data)->known_from = cap->manifest->id;
    }
}

const CpCaptureOps cp_capture_hold_output = {
    .check = output_check,
    .freeze = output_freeze,
    .end = output_end,
};
