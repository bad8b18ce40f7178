/*
 * -netdev cp-sink: a network that takes every packet and sends none
 *
 * A virtio NIC that was saved behind a tap device loads only behind a back end
 * with the same offloads, and a cluster's nodes have no tap device to offer.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "net/net.h"

typedef struct Sink {
    NetClientState nc;
    bool offloads;
} Sink;

static ssize_t sink_receive(NetClientState *nc, const uint8_t *buf, size_t size)
{
    return size;
}

static bool sink_offloads(NetClientState *nc)
{
    return container_of(nc, Sink, nc)->offloads;
}

static bool sink_has_header(NetClientState *nc, int len)
{
    return sink_offloads(nc);
}

/* The net layer records the header's length only if this callback exists. */
static void sink_set_header(NetClientState *nc, int len)
{
}

static NetClientInfo sink_info = {
    .type = NET_CLIENT_DRIVER_CP_SINK,
    .size = sizeof(Sink),
    .receive = sink_receive,
    .has_ufo = sink_offloads,
    .has_uso = sink_offloads,
    .has_vnet_hdr = sink_offloads,
    .has_vnet_hdr_len = sink_has_header,
    .set_vnet_hdr_len = sink_set_header,
};

int cp_net_init_sink(const Netdev *netdev, const char *name,
                     NetClientState *peer, Error **errp)
{
    NetClientState *nc = qemu_new_net_client(&sink_info, peer, "cp-sink", name);

    container_of(nc, Sink, nc)->offloads = netdev->u.cp_sink.vnet_hdr;
    return 0;
}
