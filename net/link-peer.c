/*
 * A link's connection to one other member
 *
 * A record is a 4-byte size, then as many bytes: an 8-byte epoch, and a frame
 * or nothing.  Both numbers are big-endian.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "net/eth.h"
#include "qemu/buffer.h"
#include "qemu/main-loop.h"
#include "io/channel-socket.h"
#include "link.h"

#define READ_SIZE (256 * KiB)

typedef struct QEMU_PACKED Head {
    uint32_t size;
    uint64_t epoch;
} Head;

struct CpPeer {
    CpLink *link;
    QIOChannelSocket *socket; /* NULL once it is gone */
    bool listening;
    int64_t epoch;
    Buffer in;
    size_t skip; /* what is left of a malformed record */
    Buffer out;
    size_t sent; /* of @out */
    bool blocked; /* waiting for the socket to take more */
    QEMUBH *burst_over; /* one write for a burst of frames */
};

static void readable(void *opaque);
static void writable(void *opaque);

static void watch(CpPeer *peer)
{
    peer->blocked = peer->out.offset && !peer->listening;
    qemu_set_fd_handler(peer->socket->fd, readable,
                        peer->blocked ? writable : NULL, peer);
}

static void disconnect(CpPeer *peer)
{
    if (peer->socket) {
        qemu_set_fd_handler(peer->socket->fd, NULL, NULL, NULL);
        g_clear_pointer(&peer->socket, object_unref);
    }
    buffer_free(&peer->out);
    peer->sent = 0;
}

static void use_socket(CpPeer *peer, QIOChannelSocket *socket)
{
    peer->socket = socket;
    qio_channel_set_blocking(QIO_CHANNEL(socket), false, NULL);
    qio_channel_set_delay(QIO_CHANNEL(socket), false);
    watch(peer);
}

static void accept_peer(CpPeer *peer)
{
    QIOChannelSocket *socket = qio_channel_socket_accept(peer->socket, NULL);

    if (socket) {
        qemu_set_fd_handler(peer->socket->fd, NULL, NULL, NULL);
        object_unref(peer->socket);
        peer->listening = false;
        use_socket(peer, socket);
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
    if (epoch < peer->epoch || epoch >= CP_EPOCH_LIMIT) {
        peer->link->counts.malformed++;
    } else {
        peer->epoch = epoch;
        if (frame) {
            cp_link_arrived(peer->link, peer, epoch, data + sizeof(*head),
                            frame);
        }
    }
    return sizeof(*head) + frame;
}

/* It always reads: an epoch must not be stuck behind frames. */
static void readable(void *opaque)
{
    CpPeer *peer = opaque;
    size_t at = 0, used;
    ssize_t size;

    if (peer->listening) {
        accept_peer(peer);
        return;
    }
    buffer_reserve(&peer->in, READ_SIZE);
    size = recv(peer->socket->fd, buffer_end(&peer->in), READ_SIZE, 0);
    if (size <= 0) {
        if (!size || (errno != EAGAIN && errno != EINTR)) {
            disconnect(peer);
        }
        return;
    }
    peer->in.offset += size;
    do {
        used = take_record(peer, peer->in.buffer + at, peer->in.offset - at);
        at += used;
    } while (used);
    peer->in.offset -= at;
    memmove(peer->in.buffer, peer->in.buffer + at, peer->in.offset);
}

/* The reader finds out about any error. */
static void writable(void *opaque)
{
    CpPeer *peer = opaque;
    ssize_t size;

    if (!peer->socket || peer->listening) {
        return;
    }
    size = send(peer->socket->fd, peer->out.buffer + peer->sent,
                peer->out.offset - peer->sent, MSG_NOSIGNAL);
    peer->sent += MAX(size, 0);
    if (peer->sent > peer->out.offset / 2) {
        buffer_advance(&peer->out, peer->sent);
        peer->sent = 0;
    }
    if (peer->blocked != (peer->out.offset > 0)) {
        watch(peer);
    }
}

bool cp_peer_send(CpPeer *peer, const void *frame, size_t size)
{
    Head head = {
        cpu_to_be32(sizeof(head.epoch) + size), cpu_to_be64(cp_links_epoch())
    };

    if (!peer->socket ||
        peer->out.offset - peer->sent > CP_LINK_QUEUE_MAX * (size ? 1 : 2)) {
        return false;
    }
    buffer_reserve(&peer->out, sizeof(head) + size);
    buffer_append(&peer->out, &head, sizeof(head));
    buffer_append(&peer->out, frame ?: "", size);
    if (!peer->blocked) {
        qemu_bh_schedule(peer->burst_over);
    }
    return true;
}

CpPeer *cp_peer_new(CpLink *link, SocketAddress *address, bool listen,
                    SocketAddress **bound, Error **errp)
{
    g_autoptr(QIOChannelSocket) socket = qio_channel_socket_new();
    CpPeer *peer;

    if ((listen ? qio_channel_socket_listen_sync(socket, address, 1, errp)
                : qio_channel_socket_connect_sync(socket, address, errp)) < 0) {
        return NULL;
    }
    *bound = listen ? qio_channel_socket_get_local_address(socket, errp)
                    : qio_channel_socket_get_remote_address(socket, errp);
    if (!*bound) {
        return NULL;
    }
    peer = g_new(CpPeer, 1);
    *peer = (CpPeer) { .link = link, .listening = listen };
    peer->burst_over = qemu_bh_new(writable, peer);
    use_socket(peer, g_steal_pointer(&socket));
    cp_peer_send(peer, NULL, 0);
    return peer;
}

void cp_peer_free(CpPeer *peer)
{
    disconnect(peer);
    qemu_bh_delete(peer->burst_over);
    buffer_free(&peer->in);
    g_free(peer);
}

int64_t cp_peer_epoch(CpPeer *peer)
{
    return peer->epoch;
}

bool cp_peer_gone(CpPeer *peer)
{
    return !peer->socket;
}
