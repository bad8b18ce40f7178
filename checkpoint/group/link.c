/*
 * -netdev cp-link: one end of a link between the members of a group
 *
 * Delay, bandwidth and loss act at the receiver, in its guest's time.  So all
 * that is in flight is in one queue, which stands still whenever the guest
 * does.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "net/eth.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-visit-checkpoint-group.h"
#include "qemu/timer.h"
#include "system/runstate.h"
#include "internal.h"

/* How long a frame from a later epoch waits for this member's checkpoint */
#define EPOCH_WAIT_MS 2000
#define STATIONS_MAX 4096
#define PEERS_MAX 64

static int64_t epoch;

CpLink *cp_link_from(NetClientState *nc)
{
    while (nc && nc->info->type != NET_CLIENT_DRIVER_CP_LINK) {
        nc = QTAILQ_NEXT(nc, next);
    }
    return nc ? container_of(nc, CpLink, nc) : NULL;
}

CpLink *cp_link_find(const char *id, Error **errp)
{
    FOR_EACH_LINK(link) {
        if (g_str_equal(link->nc.name, id)) {
            return link;
        }
    }
    error_setg(errp, "There is no -netdev cp-link with the id '%s'", id);
    return NULL;
}

static CpFrame *push(CpLink *link, int64_t sent_in, int64_t due_ns,
                     const void *data, size_t size)
{
    CpFrame *frame = g_rc_box_alloc(sizeof(*frame) + size);

    *frame = (CpFrame) { .epoch = sent_in, .due_ns = due_ns, .size = size };
    memcpy(frame->data, data, size);
    g_queue_push_tail(&link->frames, frame);
    link->bytes += sizeof(*frame) + size;
    return frame;
}

static void pop(CpLink *link)
{
    CpFrame *frame = g_queue_pop_head(&link->frames);

    link->bytes -= sizeof(*frame) + frame->size;
    g_rc_box_release(frame);
}

/*
 * When the VM stops, QEMU purges the queued frame (@size is 0), or flushes it
 * into the NIC, which refuses it (negative).  Either way it is offered again.
 */
static void frame_sent(NetClientState *nc, ssize_t size)
{
    CpLink *link = container_of(nc, CpLink, nc);

    link->offered = false;
    if (size > 0 || (size < 0 && runstate_is_running())) {
        pop(link);
    }
    timer_mod(link->due, 0);
}

static void deliver(void *opaque)
{
    CpLink *link = opaque;
    CpFrame *frame;

    while (!link->offered && (frame = g_queue_peek_head(&link->frames))) {
        if (frame->epoch > epoch) {
            timer_mod_anticipate(link->give_up, EPOCH_WAIT_MS +
                                 qemu_clock_get_ms(QEMU_CLOCK_REALTIME));
            return;
        }
        if (frame->due_ns > qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL)) {
            timer_mod(link->due, frame->due_ns);
            return;
        }
        link->offered = true;
        if (qemu_send_packet_async(&link->nc, frame->data, frame->size,
                                   frame_sent)) {
            link->offered = false;
            pop(link);
        }
    }
}

static void give_up(void *opaque)
{
    CpFrame *frame = g_queue_peek_head(&((CpLink *)opaque)->frames);

    if (frame) {
        cp_links_advance(frame->epoch);
    }
}

int64_t cp_links_epoch(void)
{
    return epoch;
}

void cp_links_advance(int64_t later)
{
    if (later <= epoch) {
        return;
    }
    epoch = later;
    FOR_EACH_LINK(link) {
        for (unsigned i = 0; i < link->peers->len; i++) {
            cp_peer_send(link->peers->pdata[i], NULL, 0);
        }
        timer_del(link->give_up);
        /* Deliver from the timer, since this may be in the pause. */
        timer_mod(link->due, 0);
    }
}

static void *station_key(const uint8_t *address)
{
    return GSIZE_TO_POINTER(cp_mac_number(address));
}

void cp_link_arrived(CpLink *link, CpPeer *from, int64_t sent_in,
                     const uint8_t *data, size_t size)
{
    int64_t at = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL);
    bool saved = link->saved && sent_in < link->saved_below;
    const CpLinkSettings *settings = &link->settings;
    CpFrame *frame;
    uint32_t draw;

    if (g_hash_table_size(link->stations) >= STATIONS_MAX) {
        g_hash_table_remove_all(link->stations);
    }
    g_hash_table_insert(link->stations, station_key(data + ETH_ALEN), from);

    link->counts.received++;
    /* Every frame draws, so that the time of a change shifts no later loss. */
    draw = link->loss ? cp_loss_draw(link->loss, data, sent_in, saved)
                      : g_random_int_range(0, CP_PPM);
    if (settings->down || draw < settings->loss_ppm) {
        link->counts.lost++;
        return;
    }
    if (link->bytes + sizeof(*frame) + size > CP_LINK_QUEUE_MAX) {
        link->counts.overflowed++;
        return;
    }
    if (settings->bandwidth) {
        at = MAX(at, link->busy_until_ns) +
             size * BITS_PER_BYTE * NANOSECONDS_PER_SECOND /
             settings->bandwidth;
        link->busy_until_ns = at;
    }
    frame = push(link, sent_in, at + cp_link_delay_ns(settings), data, size);
    if (saved) {
        link->saved_bytes += sizeof(*frame) + size;
        if (link->saved_bytes <= CP_LINK_SAVED_MAX) {
            g_ptr_array_add(link->saved, g_rc_box_acquire(frame));
        }
    }
    if (link->frames.length == 1) {
        deliver(link);
    }
}

void cp_link_clear(CpLink *link)
{
    qemu_purge_queued_packets(&link->nc);
    while (link->frames.length) {
        pop(link);
    }
    link->busy_until_ns = 0;
    timer_mod(link->due, 0);
}

void cp_link_restore(CpLink *link, int64_t due_ns, const void *data,
                     size_t size)
{
    push(link, epoch, due_ns, data, size);
    link->busy_until_ns = due_ns - cp_link_delay_ns(&link->settings);
}

/* Never asks the NIC to wait, or a frame could slip into the next epoch. */
static ssize_t link_receive(NetClientState *nc, const uint8_t *data,
                            size_t size)
{
    CpLink *link = container_of(nc, CpLink, nc);
    CpPeer *only;

    if (size < ETH_HLEN || size > NET_BUFSIZE) {
        link->counts.malformed++;
        return size;
    }
    only = is_multicast_ether_addr(data)
           ? NULL : g_hash_table_lookup(link->stations, station_key(data));
    link->counts.sent++;
    if (link->pcap) {
        cp_pcap_write(link->pcap, data, size);
    }
    FOR_EACH_POINTER(CpPeer, peer, link->peers) {
        if ((!only || peer == only) && !cp_peer_send(peer, data, size)) {
            link->counts.overflowed++;
        }
    }
    return size;
}

static void link_cleanup(NetClientState *nc)
{
    CpLink *link = container_of(nc, CpLink, nc);

    cp_link_clear(link);
    g_clear_pointer(&link->saved, g_ptr_array_unref);
    g_clear_pointer(&link->peers, g_ptr_array_unref);
    g_clear_pointer(&link->loss, cp_loss_free);
    g_clear_pointer(&link->pcap, cp_pcap_close);
    g_hash_table_unref(link->stations);
    timer_free(link->due);
    timer_free(link->give_up);
}

static NetClientInfo link_info = {
    .type = NET_CLIENT_DRIVER_CP_LINK,
    .size = sizeof(CpLink),
    .receive = link_receive,
    .cleanup = link_cleanup,
};

int cp_net_init_link(const Netdev *netdev, const char *name,
                     NetClientState *peer, Error **errp)
{
    const NetdevCpLinkOptions *opts = &netdev->u.cp_link;
    CpLinkSettings given = {
        .delay_us = opts->delay_us,
        .bandwidth = opts->bandwidth,
        .loss_ppm = opts->loss_ppm,
    };
    CpPcap *pcap = NULL;
    CpLink *link;

    if (!cp_link_settings_check(&given, errp)) {
        return -1;
    }
    if (opts->pcap) {
        pcap = cp_pcap_open(opts->pcap, errp);
        if (!pcap) {
            return -1;
        }
    }
    link = container_of(qemu_new_net_client(&link_info, peer, "cp-link", name),
                        CpLink, nc);
    link->settings = link->given = given;
    link->loss = opts->has_seed ? cp_loss_new(opts->seed) : NULL;
    link->pcap = pcap;
    link->peers = g_ptr_array_new_with_free_func((GDestroyNotify)cp_peer_free);
    link->stations = g_hash_table_new(NULL, NULL);
    link->due = timer_new_ns(QEMU_CLOCK_VIRTUAL, deliver, link);
    link->give_up = timer_new_ms(QEMU_CLOCK_REALTIME, give_up, link);
    cp_timeline_follow();
    return 0;
}

static CpLink *find_link_with_room(const char *id, Error **errp)
{
    CpLink *link = cp_link_find(id, errp);

    if (link && link->peers->len == PEERS_MAX) {
        error_setg(errp, "A link has at most %d peers", PEERS_MAX);
        return NULL;
    }
    return link;
}

coroutine_fn SocketAddress *cp_link_connect(const CpConnectOptions *opts,
                                            Error **errp)
{
    g_autoptr(SocketAddress) bound = NULL;
    CpLink *link = find_link_with_room(opts->id, errp);
    CpLinkListener *listener = NULL;
    QIOChannel *channel = NULL;

    if (link && opts->listen) {
        listener = cp_link_listener_new(opts, &bound, errp);
    } else if (link) {
        channel = cp_link_call(opts, &bound, errp);
        /* It may have been deleted during the handshake. */
        link = channel ? find_link_with_room(opts->id, errp) : NULL;
    }
    if (!link || (!listener && !channel)) {
        object_unref(channel);
        return NULL;
    }
    g_ptr_array_add(link->peers, cp_peer_new(link, listener, channel));
    return g_steal_pointer(&bound);
}

CpLinkInfoList *cp_links_info(void)
{
    CpLinkInfoList *list = NULL, **tail = &list;

    FOR_EACH_LINK(link) {
        CpLinkInfo info = link->counts;

        info.delay_us = link->settings.delay_us;
        info.bandwidth = link->settings.bandwidth;
        info.loss_ppm = link->settings.loss_ppm;
        info.down = link->settings.down;
        info.id = link->nc.name;
        info.queued = link->frames.length;
        for (unsigned i = 0; i < link->peers->len; i++) {
            info.peers += !cp_peer_gone(link->peers->pdata[i]);
        }
        QAPI_LIST_APPEND(tail, QAPI_CLONE(CpLinkInfo, &info));
    }
    return list;
}
