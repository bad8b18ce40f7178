/*
 * What the files of this folder share.  Everything needs the BQL.
 *
 * Each member has an epoch, which its checkpoints raise.  A frame carries its
 * sender's.  One from a later epoch waits for the receiver's checkpoint, and
 * one from an earlier epoch that the guest did not have by then is saved with
 * it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_GROUP_INTERNAL_H
#define CP_GROUP_INTERNAL_H

#include "checkpoint/group.h"
#include "cp/checkpoint/engine/capture.h"
#include "io/channel.h"
#include "net/net.h"

#define CP_EPOCH_LIMIT (1LL << 53)
/* For one link's queue, and for what waits to go to one peer. */
#define CP_LINK_QUEUE_MAX (16 * MiB)

typedef struct CpLinkListener CpLinkListener;
typedef struct CpPeer CpPeer;

/* What a member tells its peers.  Until it does, all is 0. */
typedef struct CpStanding {
    int64_t origin; /* as in CpTimeline */
    int64_t generation;
    int64_t spent; /* see cp_timeline_spent() */
    int64_t paused;
} CpStanding;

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

/* member.c */

/* That of the capture in progress; 0 if the VM is no member. */
int64_t cp_member_epoch(void);

/* link.c */

int64_t cp_links_epoch(void);
/* Do nothing unless @epoch is later. */
void cp_links_advance(int64_t epoch);
CpLinkInfoList *cp_links_info(void);
/* The first link in net_clients from @nc on, or NULL. */
CpLink *cp_link_from(NetClientState *nc);

#define FOR_EACH_LINK(link) \
    for (CpLink *link = cp_link_from(QTAILQ_FIRST(&net_clients)); link; \
         link = cp_link_from(QTAILQ_NEXT(&link->nc, next)))

CpFrame *cp_frame_new(int64_t sent_in, int64_t due_ns, const void *data,
                      size_t size);
void cp_link_arrived(CpLink *link, CpPeer *from, int64_t epoch,
                     const uint8_t *data, size_t size);
/* Takes @frames, of CpFrame. */
void cp_link_replace_frames(CpLink *link, GPtrArray *frames);

/* link-connect.c: @tls_creds is an id or NULL; free *@bound even on failure */

/* Takes the connection to the peer, and must free the listener. */
typedef void CpLinkListenerFunc(QIOChannel *channel, void *opaque);

CpLinkListener *cp_link_listener_new(SocketAddress *address,
                                     const char *tls_creds,
                                     SocketAddress **bound, Error **errp);
void cp_link_listener_start(CpLinkListener *listener, CpLinkListenerFunc *found,
                            void *opaque);
void cp_link_listener_free(CpLinkListener *listener);
coroutine_fn QIOChannel *cp_link_call(SocketAddress *address,
                                      const char *tls_creds,
                                      SocketAddress **bound, Error **errp);

/* link-peer.c */

/* Takes the one of @listener and @channel that is given. */
CpPeer *cp_peer_new(CpLink *link, CpLinkListener *listener,
                    QIOChannel *channel);
void cp_peer_free(CpPeer *peer);
/* Without a frame, this only tells the epoch.  False if there is no room. */
bool cp_peer_send(CpPeer *peer, const void *frame, size_t size);
/* All its frames of epochs before this have arrived. */
int64_t cp_peer_epoch(CpPeer *peer);
bool cp_peer_gone(CpPeer *peer);
/* Send our standing, if it has changed. */
void cp_peer_tell(CpPeer *peer);
/* False if its guest still runs at the g_get_monotonic_time() @deadline. */
bool cp_peer_await_pause(CpPeer *peer, int64_t deadline);

/*
 * timeline.c: a load starts a new timeline.  Members are on the same one if
 * they have loaded the same checkpoint of their group, and none has run on it
 * before the others loaded it.  Only then do they get each other's frames, and
 * only then can they make a checkpoint together.
 */

const CpTimeline *cp_timeline(void);
/* The latest generation in which any member is known to have run. */
int64_t cp_timeline_spent(void);
/* Has it peers, in a group that it has checkpointed with or is @loading? */
bool cp_timeline_linked(const CpManifest *loading);
/* Waits briefly for the peers to say that they are paused. */
bool cp_timeline_peers_paused(Error **errp);
/* The VM has loaded @manifest, or with NULL one of QEMU's snapshots. */
void cp_timeline_loaded(const CpManifest *manifest, bool powered_off);
/* Has it been loaded as powered off, and not been started since? */
bool cp_timeline_still_off(void);
/* The VM takes part in a checkpoint with @epoch, which all members hear. */
void cp_timeline_takes_part(int64_t epoch);
void cp_timeline_committed(int64_t epoch);
/* Keep the standing up to date from now on. */
void cp_timeline_follow(void);
CpStanding cp_timeline_standing(void);
void cp_timeline_heard(const CpStanding *peer);

/* clocks.c: leaving host time out of a member's clocks */

/* Stop QEMU's own clocks, which under TCG are all that a guest has.  Nests. */
void cp_clocks_stop(void);
void cp_clocks_resume(void);
/* May they stop while vCPUs run?  Only if no other clock would go on. */
bool cp_clocks_can_stop(void);
CpPauseFunc cp_clocks_pause_step;

/* late-wake.c: leave out the guest's waits for the host.  These nest too. */
void cp_hide_late_wakes(void);
void cp_show_late_wakes_in(int64_t ms);

/* cold-start.c: whether the time that TCG needs to warm up is left out */
void cp_hide_cold_start(bool hide);

#endif
