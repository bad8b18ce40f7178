/*
 * Connecting a link to its peer, and authenticating the peer
 *
 * A peer proves a pre-shared key by TLS, or on a Unix socket that it is of our
 * own user.  A listener gives every caller its own handshake, and goes on
 * listening until one succeeds, so a stranger who calls first holds up nobody.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "crypto/tlscredspsk.h"
#include "io/channel-socket.h"
#include "io/channel-tls.h"
#include "qapi/error.h"
#include "qemu/coroutine.h"
#include "qemu/main-loop.h"
#include "internal.h"

#define CALLERS_MAX 128
#define HANDSHAKE_S 30

struct CpLinkListener {
    QIOChannelSocket *socket;
    QCryptoTLSCreds *creds; /* or NULL */
    GQueue callers; /* QIOChannelTLS in their handshakes, the oldest first */
    CpLinkListenerFunc *found;
    void *opaque;
};

typedef struct Handshake {
    QemuCoSleep sleep;
    bool over;
    Error *err;
} Handshake;

static QCryptoTLSCreds *find_creds(const char *id, bool listen, Error **errp)
{
    QCryptoTLSCredsEndpoint end = listen ? QCRYPTO_TLS_CREDS_ENDPOINT_SERVER
                                         : QCRYPTO_TLS_CREDS_ENDPOINT_CLIENT;
    Object *obj = object_resolve_path_component(object_get_objects_root(), id);

    /* Anonymous credentials would not prove who the peer is. */
    if (!object_dynamic_cast(obj, TYPE_QCRYPTO_TLS_CREDS_PSK)) {
        error_setg(errp, "There is no tls-creds-psk object with the id '%s'",
                   id);
        return NULL;
    }
    return qcrypto_tls_creds_check_endpoint(QCRYPTO_TLS_CREDS(obj), end, errp)
           ? QCRYPTO_TLS_CREDS(obj) : NULL;
}

static bool check_plain(bool local, Error **errp)
{
    if (!local) {
        error_setg(errp, "Anyone who reaches that address could pass for the "
                   "peer; give both ends tls-creds, the id of a tls-creds-psk "
                   "object, or use a Unix socket");
    }
    return local;
}

/* Returns a non-blocking socket.  *@creds is NULL without tls-creds. */
static QIOChannelSocket *open_socket(const CpConnectOptions *opts,
                                     QCryptoTLSCreds **creds,
                                     SocketAddress **bound, Error **errp)
{
    g_autoptr(QIOChannelSocket) socket = qio_channel_socket_new();
    SocketAddress *address = opts->address;
    bool listen = opts->listen, plain = !opts->tls_creds;
    int ret;

    *creds = plain ? NULL : find_creds(opts->tls_creds, listen, errp);
    if (!plain && !*creds) {
        return NULL;
    }
    /* Whether a passed descriptor is a Unix socket is checked further down. */
    if (plain && !check_plain(address->type == SOCKET_ADDRESS_TYPE_UNIX ||
                              address->type == SOCKET_ADDRESS_TYPE_FD, errp)) {
        return NULL;
    }
    ret = listen
          ? qio_channel_socket_listen_sync(socket, address, SOMAXCONN, errp)
          : qio_channel_socket_connect_sync(socket, address, errp);
    if (ret < 0 ||
        (plain && !check_plain(socket->localAddr.ss_family == AF_UNIX, errp))) {
        return NULL;
    }
    qio_channel_set_blocking(QIO_CHANNEL(socket), false, NULL);
    qio_channel_set_delay(QIO_CHANNEL(socket), false);
    *bound = listen ? qio_channel_socket_get_local_address(socket, errp)
                    : qio_channel_socket_get_remote_address(socket, errp);
    return *bound ? g_steal_pointer(&socket) : NULL;
}

/* File modes are no proof: they follow the umask, or the socket is abstract. */
static bool is_of_our_user(QIOChannelSocket *socket)
{
    struct ucred peer;
    socklen_t size = sizeof(peer);

    return !getsockopt(socket->fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) &&
           (peer.uid == geteuid() || !peer.uid);
}

/* Closing also ends a handshake, which holds a reference of its own. */
static void hang_up(void *channel)
{
    qio_channel_close(channel, NULL);
    object_unref(channel);
}

static void caller_shook_hands(QIOTask *task, void *opaque)
{
    QIOChannel *caller = QIO_CHANNEL(qio_task_get_source(task));
    CpLinkListener *listener = opaque;

    g_queue_remove(&listener->callers, caller);
    if (qio_task_propagate_error(task, NULL)) {
        hang_up(caller);
    } else {
        listener->found(caller, listener->opaque);
    }
}

static void accept_caller(void *opaque)
{
    CpLinkListener *listener = opaque;
    g_autoptr(QIOChannelSocket) socket =
        qio_channel_socket_accept(listener->socket, NULL);
    QIOChannelTLS *caller;

    if (!socket) {
        return;
    }
    qio_channel_set_blocking(QIO_CHANNEL(socket), false, NULL);
    qio_channel_set_delay(QIO_CHANNEL(socket), false);
    if (!listener->creds) {
        if (is_of_our_user(socket)) {
            listener->found(QIO_CHANNEL(object_ref(socket)), listener->opaque);
        }
        return;
    }
    if (listener->callers.length == CALLERS_MAX) {
        hang_up(g_queue_pop_head(&listener->callers));
    }
    caller = qio_channel_tls_new_server(QIO_CHANNEL(socket), listener->creds,
                                        NULL, NULL);
    if (caller) {
        g_queue_push_tail(&listener->callers, caller);
        qio_channel_tls_handshake(caller, caller_shook_hands, listener, NULL,
                                  NULL);
    }
}

CpLinkListener *cp_link_listener_new(const CpConnectOptions *opts,
                                     SocketAddress **bound, Error **errp)
{
    QCryptoTLSCreds *creds;
    QIOChannelSocket *socket = open_socket(opts, &creds, bound, errp);
    CpLinkListener *listener;

    if (!socket) {
        return NULL;
    }
    listener = g_new(CpLinkListener, 1);
    *listener = (CpLinkListener) { .socket = socket, .creds = creds };
    object_ref(creds);
    return listener;
}

void cp_link_listener_start(CpLinkListener *listener, CpLinkListenerFunc *found,
                            void *opaque)
{
    listener->found = found;
    listener->opaque = opaque;
    qemu_set_fd_handler(listener->socket->fd, accept_caller, NULL, listener);
}

void cp_link_listener_free(CpLinkListener *listener)
{
    qemu_set_fd_handler(listener->socket->fd, NULL, NULL, NULL);
    g_queue_clear_full(&listener->callers, hang_up);
    object_unref(listener->socket);
    object_unref(listener->creds);
    g_free(listener);
}

static void listener_shook_hands(QIOTask *task, void *opaque)
{
    Handshake *handshake = opaque;

    handshake->over = true;
    qio_task_propagate_error(task, &handshake->err);
    qemu_co_sleep_wake(&handshake->sleep);
}

static coroutine_fn QIOChannel *start_tls(QIOChannelSocket *socket,
                                          QCryptoTLSCreds *creds, Error **errp)
{
    QIOChannelTLS *tls = qio_channel_tls_new_client(QIO_CHANNEL(socket), creds,
                                                    NULL, errp);
    Handshake handshake = { };

    if (!tls) {
        return NULL;
    }
    qio_channel_tls_handshake(tls, listener_shook_hands, &handshake, NULL,
                              NULL);
    if (!handshake.over) {
        qemu_co_sleep_ns_wakeable(&handshake.sleep, QEMU_CLOCK_REALTIME,
                                  HANDSHAKE_S * NANOSECONDS_PER_SECOND);
    }
    if (!handshake.over) {
        error_setg(errp, "The listener has not answered in %d s", HANDSHAKE_S);
    } else if (handshake.err) {
        error_propagate_prepend(errp, handshake.err, "The listener has not "
                                "taken our key; both ends need the same: ");
    } else {
        return QIO_CHANNEL(tls);
    }
    hang_up(tls);
    return NULL;
}

coroutine_fn QIOChannel *cp_link_call(const CpConnectOptions *opts,
                                      SocketAddress **bound, Error **errp)
{
    QCryptoTLSCreds *creds;
    g_autoptr(QIOChannelSocket) socket = open_socket(opts, &creds, bound, errp);

    if (!socket) {
        return NULL;
    }
    if (creds) {
        return start_tls(socket, creds, errp);
    }
    if (!is_of_our_user(socket)) {
        error_setg(errp, "Another user listens on that socket; if it is the "
                   "peer, give both ends tls-creds");
        return NULL;
    }
    return QIO_CHANNEL(object_ref(socket));
}
