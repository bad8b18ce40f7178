/*
 * A file that has no name, handed from process to process of one user
 *
 * The processes meet at an abstract Unix socket.  Whoever binds it makes the
 * file.  Each later one is sent both the file and the listening socket, and
 * from then on answers there too.  So any of them may end at any time, and the
 * kernel frees the file and the address with the last, however that ends.
 *
 * Such a socket has no permissions, so both sides check the other's user.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <poll.h>
#include <sys/un.h>
#include "cp/checkpoint/engine/worker.h"
#include "cp/util/array.h"
#include "qapi/error.h"
#include "qemu/event_notifier.h"
#include "qemu/thread.h"
#include "handover.h"

/* The maker of a file tells those who wait that it is alive, this often. */
#define HEARTBEAT_MS 1000
#define PATIENCE_SECONDS 5
#define RETRY_US 2000

enum { FD_FILE, FD_LISTENER, FDS };

struct CpHandover {
    uid_t user;
    int listener;
    int file; /* atomic */
    bool leaving; /* atomic */
    EventNotifier wake;
    QemuThread thread;
};

typedef struct Message {
    struct msghdr header;
    struct iovec iov;
    char byte;
    char control[CMSG_SPACE(FDS * sizeof(int))] QEMU_ALIGNED(sizeof(size_t));
} Message;

static void message_init(Message *m, bool with_fds)
{
    *m = (Message) {
        .header = {
            .msg_iov = &m->iov,
            .msg_iovlen = 1,
            .msg_control = with_fds ? m->control : NULL,
            .msg_controllen = with_fds ? sizeof(m->control) : 0,
        },
        .iov = { &m->byte, 1 },
    };
}

static bool is_own_user(const CpHandover *h, int sock)
{
    struct ucred peer;
    socklen_t size = sizeof(peer);

    return !getsockopt(sock, SOL_SOCKET, SO_PEERCRED, &peer, &size) &&
           peer.uid == h->user;
}

/* Answering */

/* Without a @file it is a heartbeat.  One who misses an answer asks again. */
static void answer(const CpHandover *h, int sock, int file)
{
    int fds[FDS] = { [FD_FILE] = file, [FD_LISTENER] = h->listener };
    Message m;

    message_init(&m, file >= 0);
    if (file >= 0) {
        struct cmsghdr *rights = CMSG_FIRSTHDR(&m.header);

        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        rights->cmsg_len = CMSG_LEN(sizeof(fds));
        memcpy(CMSG_DATA(rights), fds, sizeof(fds));
    }
    sendmsg(sock, &m.header, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static void close_element(void *sock)
{
    close(*(int *)sock);
}

static void admit(CpHandover *h, GArray *waiting)
{
    int sock = accept4(h->listener, NULL, NULL, SOCK_CLOEXEC);

    if (sock >= 0 && is_own_user(h, sock)) {
        g_array_append_val(waiting, sock);
    } else if (sock >= 0) {
        close(sock);
    } else if (errno != EAGAIN) {
        /* With no descriptor to spare, poll() would return again at once. */
        g_usleep(RETRY_US);
    }
}

static void *handover_thread(void *opaque)
{
    g_autoptr(GArray) waiting = g_array_new(false, false, sizeof(int));
    CpHandover *h = opaque;
    struct pollfd fds[] = {
        { h->listener, POLLIN },
        { event_notifier_get_fd(&h->wake), POLLIN },
    };

    g_array_set_clear_func(waiting, close_element);
    while (!qatomic_read(&h->leaving)) {
        int file;

        poll(fds, ARRAY_SIZE(fds), waiting->len ? HEARTBEAT_MS : -1);
        event_notifier_test_and_clear(&h->wake);
        admit(h, waiting);
        file = qatomic_read(&h->file);
        FOR_EACH_ELEMENT(int, sock, waiting) {
            answer(h, *sock, file);
        }
        if (file >= 0) {
            g_array_set_size(waiting, 0);
        }
    }
    return NULL;
}

/* Asking */

typedef enum Outcome { JOINED, ASK_AGAIN, FAILED } Outcome;

static Outcome no_answer(Error **errp)
{
    error_setg(errp, "the other clones do not answer; they may be stopped");
    return FAILED;
}

static Outcome take_fds(CpHandover *h, Message *m, Error **errp)
{
    struct cmsghdr *rights = CMSG_FIRSTHDR(&m->header);
    size_t size = rights ? rights->cmsg_len - CMSG_LEN(0) : 0;
    int fds[FDS] = { -1, -1 };

    if (size) {
        memcpy(fds, CMSG_DATA(rights), size);
    }
    h->file = fds[FD_FILE];
    h->listener = fds[FD_LISTENER];
    if (h->listener < 0) {
        error_setg(errp, "QEMU has too many open files");
        return FAILED;
    }
    return JOINED;
}

static Outcome receive(CpHandover *h, int sock, Error **errp)
{
    ssize_t size;
    Message m;

    if (!is_own_user(h, sock)) {
        error_setg(errp, "another user has taken the address at which the "
                   "clones meet");
        return FAILED;
    }
    do {
        message_init(&m, true);
        size = RETRY_ON_EINTR(recvmsg(sock, &m.header, MSG_CMSG_CLOEXEC));
    } while (size > 0 && !m.header.msg_controllen &&
             !(m.header.msg_flags & MSG_CTRUNC));

    if (size > 0) {
        return take_fds(h, &m, errp);
    }
    return size < 0 && errno == EAGAIN ? no_answer(errp) : ASK_AGAIN;
}

static Outcome meet(CpHandover *h, const char *digest, Error **errp)
{
    struct timeval patience = { .tv_sec = PATIENCE_SECONDS };
    struct sockaddr_un un = { .sun_family = AF_UNIX };
    struct sockaddr *address = (struct sockaddr *)&un;
    int sock = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    Outcome outcome = ASK_AGAIN;
    socklen_t size;

    snprintf(un.sun_path + 1, sizeof(un.sun_path) - 1, "%u/qemu-cp/%s", h->user,
             digest);
    size = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(un.sun_path + 1);
    if (sock >= 0 && !bind(sock, address, size) && !listen(sock, SOMAXCONN)) {
        /* All processes are woken for a connection, and only one gets it. */
        g_unix_set_fd_nonblocking(sock, true, NULL);
        h->listener = sock;
        return JOINED;
    }
    if (errno != EADDRINUSE) {
        error_setg_errno(errp, errno, "the host denies a socket");
        outcome = FAILED;
    } else {
        setsockopt(sock, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
        setsockopt(sock, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
        if (!connect(sock, address, size)) {
            outcome = receive(h, sock, errp);
        } else if (errno == EAGAIN) {
            outcome = no_answer(errp);
        }
    }
    if (sock >= 0) {
        close(sock);
    }
    return outcome;
}

static void handover_free(CpHandover *h)
{
    if (h->file >= 0) {
        close(h->file);
    }
    if (h->listener >= 0) {
        close(h->listener);
    }
    event_notifier_cleanup(&h->wake);
    g_free(h);
}

CpHandover *cp_handover_join(const char *name, Error **errp)
{
    int tries = PATIENCE_SECONDS * G_USEC_PER_SEC / RETRY_US;
    /* Every user can see the address, and it has to be short. */
    g_autofree char *digest = g_compute_checksum_for_string(G_CHECKSUM_SHA256,
                                                            name, -1);
    CpHandover *h;
    Outcome outcome;

    if (!cp_room_for(0, 1, errp)) {
        return NULL;
    }
    h = g_new(CpHandover, 1);
    *h = (CpHandover) { .user = geteuid(), .listener = -1, .file = -1 };
    if (event_notifier_init(&h->wake, false) < 0) {
        error_setg_errno(errp, errno, "the host denies an eventfd");
        g_free(h);
        return NULL;
    }
    /* The one who has the address may be about to listen, or to end. */
    while ((outcome = meet(h, digest, errp)) == ASK_AGAIN && tries--) {
        g_usleep(RETRY_US);
    }
    if (outcome == ASK_AGAIN) {
        no_answer(errp);
    }
    if (outcome != JOINED) {
        handover_free(h);
        return NULL;
    }
    qemu_thread_create(&h->thread, "cp-handover", handover_thread, h,
                       QEMU_THREAD_JOINABLE);
    return h;
}

int cp_handover_file(const CpHandover *h)
{
    return h->file;
}

void cp_handover_offer(CpHandover *h, int fd)
{
    qatomic_set(&h->file, fd);
    event_notifier_set(&h->wake);
}

void cp_handover_leave(CpHandover *h)
{
    qatomic_set(&h->leaving, true);
    event_notifier_set(&h->wake);
    qemu_thread_join(&h->thread);
    handover_free(h);
}
