/*
 * What the files of cp-link share
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef NET_LINK_H
#define NET_LINK_H

#include "checkpoint/link.h"
#include "net/net.h"
#include "qemu/units.h"

/* For one link's queue, and for what waits to go to one peer. */
#define CP_LINK_QUEUE_MAX (16 * MiB)

typedef struct CpPeer CpPeer;

/* Counts references, as a GLib box. */
typedef struct CpFrame {
    int64_t epoch;
    int64_t due_ns; /* in the guest's time */
    size_t size;
    uint8_t data[];
} CpFrame;

typedef struct CpLink {
    NetClientState nc;
    int64_t delay_ns;
    uint64_t bandwidth; /* bits a second, or 0 */
    double loss;

    GPtrArray *peers;
    GHashTable *stations; /* an address -> the peer that sends from it */
    CpLinkInfo counts;

    /* Frames for our guest.  The first stays until the NIC has taken it. */
    GQueue frames;
    size_t bytes;
    bool offered;
    int64_t busy_until_ns;
    QEMUTimer *due;
    QEMUTimer *give_up;

    /* During a capture: the frames that it saves */
    GPtrArray *saved;
    size_t saved_bytes;
    int64_t saved_below; /* an epoch */
} CpLink;

/* link.c */

/* Every CpLink.  Free only the list. */
GSList *cp_links(void);
CpFrame *cp_frame_new(int64_t sent_in, int64_t due_ns, const void *data,
                      size_t size);
void cp_link_arrived(CpLink *link, CpPeer *from, int64_t epoch,
                     const uint8_t *data, size_t size);
/* Takes @frames, of CpFrame. */
void cp_link_replace_frames(CpLink *link, GPtrArray *frames);

/* link-peer.c */

/* With @listen, the first to connect is the peer. */
CpPeer *cp_peer_new(CpLink *link, SocketAddress *address, bool listen,
                    SocketAddress **bound, Error **errp);
void cp_peer_free(CpPeer *peer);
/* Without a frame, this only tells the epoch.  False if there is no room. */
bool cp_peer_send(CpPeer *peer, const void *frame, size_t size);
/* All its frames of epochs before this have arrived. */
int64_t cp_peer_epoch(CpPeer *peer);
bool cp_peer_gone(CpPeer *peer);

#endif
