/*
 * A link's connection to one other member
 *
 * A record is a 4-byte size, then as many bytes: an 8-byte epoch, and a frame
 * or nothing.  With all bits set in place of the epoch, it has the sender's
 * CpMemberState instead of a frame.  All numbers are big-endian.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "net/eth.h"
#include "qemu/buffer.h"
#include "qemu/error-report.h"
#include "qemu/main-loop.h"
#include "internal.h"

#define READ_SIZE (256 * KiB)
/* A smaller read could leave bytes within TLS, where no poll() sees them. */
#define TLS_RECORD_MAX (16 * KiB)
#define STATE_MARK (-1)
#define AWAIT_POLL_US 1000

typedef struct QEMU_PACKED Head {
    uint32_t size;
    uint64_t epoch;
} Head;

struct CpPeer {
    CpLink *link;
    /* It has one of these two, or neither once the peer is gone. */
    CpLinkListener *listener;
    QIOChannel *channel;
    int64_t epoch;
    CpMemberState heard;
    CpMemberState told;
    bool warned; /* that its frames are dropped; once for each generation */
    Buffer in;
    size_t skip; /* what is left of a malformed record */
    Buffer out;
    size_t sent; /* of @out */
    bool blocked; /* waiting for the socket to take more */
    QEMUBH *write_bh; /* so that a burst of frames takes one write */
};

static void readable(void *opaque);
static void writable(void *opaque);

static void set_handlers(CpPeer *peer, IOHandler *read, IOHandler *write)
{
    AioContext *ctx = iohandler_get_aio_context();

    qio_channel_set_aio_fd_handler(peer->channel, ctx, read, ctx, write, peer);
}

static void watch(CpPeer *peer)
{
    peer->blocked = peer->out.offset;
    set_handlers(peer, readable, peer->blocked ? writable : NULL);
}

static void disconnect(CpPeer *peer)
{
    g_clear_pointer(&peer->listener, cp_link_listener_free);
    if (peer->channel) {
        set_handlers(peer, NULL, NULL);
        g_clear_pointer(&peer->channel, object_unref);
    }
    buffer_free(&peer->out);
    peer->sent = 0;
}

static void connected(QIOChannel *channel, void *opaque)
{
    CpPeer *peer = opaque;

    g_clear_pointer(&peer->listener, cp_link_listener_free);
    peer->channel = channel;
    watch(peer);
}

static bool take_state(CpPeer *peer, const uint8_t *data)
{
    CpMemberState heard = {
        .origin = ldq_be_p(data), .generation = ldq_be_p(data + 8),
        .last_run = ldq_be_p(data + 16), .paused = ldq_be_p(data + 24),
    };

    if (heard.last_run >= CP_EPOCH_LIMIT) {
        return false;
    }
    peer->warned &= heard.generation == peer->heard.generation;
    peer->heard = heard;
    cp_timeline_heard(&heard);
    return true;
}

static void take_frame(CpPeer *peer, const uint8_t *data, size_t size)
{
    CpMemberState ours = cp_timeline_state();

    if (peer->heard.origin == ours.origin &&
        peer->heard.generation == ours.generation) {
        cp_link_arrived(peer->link, peer, peer->epoch, data, size);
        return;
    }
    peer->link->counts.mistimed++;
    if (!peer->warned) {
        peer->warned = true;
        warn_report("A peer on link '%s' is at another time than this member, "
                    "so its frames are dropped; stop all members, and load the "
                    "same checkpoint in each", peer->link->nc.name);
    }
}

/* Returns how much of @data it has used, or 0 if it needs more. */
static size_t take_record(CpPeer *peer, const uint8_t *data, size_t have)
{
    const Head *head = (const Head *)data;
    size_t size = have < sizeof(head->size) ? 0 : be32_to_cpu(head->size);
    size_t frame = size - sizeof(head->epoch);
    int64_t epoch;

    if (peer->skip) {
        have = MIN(have, peer->skip);
        peer->skip -= have;
        return have;
    }
    if (have < sizeof(head->size)) {
        return 0;
    }
    if (frame && (frame < ETH_HLEN || frame > NET_BUFSIZE)) {
        peer->link->counts.malformed++;
        peer->skip = size;
        return sizeof(head->size);
    }
    if (have < sizeof(*head) + frame) {
        return 0;
    }
    epoch = be64_to_cpu(head->epoch);
    if (epoch == STATE_MARK && frame == sizeof(CpMemberState)) {
        peer->link->counts.malformed +=
            !take_state(peer, data + sizeof(*head));
    } else if (epoch < peer->epoch || epoch >= CP_EPOCH_LIMIT) {
        peer->link->counts.malformed++;
    } else {
        peer->epoch = epoch;
        if (frame) {
            take_frame(peer, data + sizeof(*head), frame);
        }
    }
    return sizeof(*head) + frame;
}

/* Reads even if the link's queue is full: a new epoch has to get through. */
static void readable(void *opaque)
{
    CpPeer *peer = opaque;
    size_t at = 0, room = READ_SIZE, used;
    ssize_t size;

    buffer_reserve(&peer->in, room);
    do {
        size = qio_channel_read(peer->channel, (char *)buffer_end(&peer->in),
                                room, NULL);
        peer->in.offset += MAX(size, 0);
        room -= MAX(size, 0);
    } while (size >= TLS_RECORD_MAX && room >= TLS_RECORD_MAX);
    do {
        used = take_record(peer, peer->in.buffer + at, peer->in.offset - at);
        at += used;
    } while (used);
    peer->in.offset -= at;
    memmove(peer->in.buffer, peer->in.buffer + at, peer->in.offset);
    if (size <= 0 && size != QIO_CHANNEL_ERR_BLOCK) {
        disconnect(peer);
    }
}

/* Errors are ignored here, since readable() meets them too. */
static void writable(void *opaque)
{
    CpPeer *peer = opaque;
    ssize_t size = 1;

    if (!peer->channel) {
        return;
    }
    /* TLS takes one of its records at a time. */
    while (size > 0 && peer->sent < peer->out.offset) {
        size = qio_channel_write(peer->channel,
                                 (char *)peer->out.buffer + peer->sent,
                                 peer->out.offset - peer->sent, NULL);
        peer->sent += MAX(size, 0);
    }
    if (peer->sent > peer->out.offset / 2) {
        buffer_advance(&peer->out, peer->sent);
        peer->sent = 0;
    }
    if (peer->blocked != (peer->out.offset > 0)) {
        watch(peer);
    }
}

static void put_record(CpPeer *peer, int64_t epoch, const void *data,
                       size_t size)
{
    Head head = { cpu_to_be32(sizeof(head.epoch) + size), cpu_to_be64(epoch) };

    buffer_reserve(&peer->out, sizeof(head) + size);
    buffer_append(&peer->out, &head, sizeof(head));
    buffer_append(&peer->out, data ?: "", size);
    if (!peer->blocked) {
        qemu_bh_schedule(peer->write_bh);
    }
}

bool cp_peer_send(CpPeer *peer, const void *frame, size_t size)
{
    /* When there is no room for frames, there still is for a new epoch. */
    size_t limit = size ? CP_LINK_QUEUE_MAX : 2 * CP_LINK_QUEUE_MAX;

    if (cp_peer_gone(peer) || peer->out.offset - peer->sent > limit) {
        return false;
    }
    put_record(peer, cp_links_epoch(), frame, size);
    return true;
}

void cp_peer_send_state(CpPeer *peer)
{
    CpMemberState ours = cp_timeline_state();
    uint64_t words[] = {
        cpu_to_be64(ours.origin), cpu_to_be64(ours.generation),
        cpu_to_be64(ours.last_run), cpu_to_be64(ours.paused)
    };

    if (!cp_peer_gone(peer) && memcmp(&ours, &peer->told, sizeof(ours))) {
        peer->told = ours;
        put_record(peer, STATE_MARK, words, sizeof(words));
    }
}

bool cp_peer_await_pause(CpPeer *peer, int64_t deadline)
{
    while (peer->channel) {
        readable(peer);
        if (peer->heard.paused || !peer->channel) {
            break;
        }
        if (g_get_monotonic_time() > deadline) {
            return false;
        }
        g_usleep(AWAIT_POLL_US);
    }
    return true;
}

CpPeer *cp_peer_new(CpLink *link, CpLinkListener *listener, QIOChannel *channel)
{
    CpPeer *peer = g_new(CpPeer, 1);

    *peer = (CpPeer) { .link = link, .listener = listener };
    peer->write_bh = qemu_bh_new(writable, peer);
    if (listener) {
        cp_link_listener_start(listener, connected, peer);
    } else {
        connected(channel, peer);
    }
    cp_peer_send(peer, NULL, 0);
    cp_peer_send_state(peer);
    return peer;
}

void cp_peer_free(CpPeer *peer)
{
    disconnect(peer);
    qemu_bh_delete(peer->write_bh);
    buffer_free(&peer->in);
    g_free(peer);
}

int64_t cp_peer_epoch(CpPeer *peer)
{
    return peer->epoch;
}

bool cp_peer_gone(CpPeer *peer)
{
    return !peer->listener && !peer->channel;
}
