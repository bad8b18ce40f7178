/*
 * What the files of this folder share.  Everything needs the BQL.
 *
 * Each member has an epoch, a number that its checkpoints raise, and each frame
 * carries that of its sender.  A frame from a later epoch waits until the
 * receiver has taken its checkpoint too.  A frame from an earlier epoch, if the
 * guest had not received it by the checkpoint, is saved in the checkpoint.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_GROUP_INTERNAL_H
#define CP_GROUP_INTERNAL_H

#include "checkpoint/group.h"
#include "cp/checkpoint/engine/capture.h"
#include "io/channel.h"
#include "net/eth.h"
#include "net/net.h"
#include "qemu/timer.h"

#define CP_EPOCH_LIMIT (1LL << 53)
/* For one link's queue, and for what waits to go to one peer. */
#define CP_LINK_QUEUE_MAX (16 * MiB)
/* For one link's frames in a checkpoint */
#define CP_LINK_SAVED_MAX (4 * CP_LINK_QUEUE_MAX)
#define CP_PPM 1000000

typedef struct CpLinkListener CpLinkListener;
typedef struct CpLoss CpLoss;
typedef struct CpPcap CpPcap;
typedef struct CpPeer CpPeer;

/* What a member tells its peers.  Until it does, all is 0. */
typedef struct CpMemberState {
    int64_t origin; /* as in CpTimeline */
    int64_t generation;
    int64_t last_run; /* the latest generation in which any member has run */
    int64_t paused;
} CpMemberState;

/* Reference-counted, by g_rc_box_acquire() and g_rc_box_release() */
typedef struct CpFrame {
    int64_t epoch;
    int64_t due_ns; /* in the guest's time */
    size_t size;
    uint8_t data[];
} CpFrame;

typedef struct CpLink {
    NetClientState nc;
    CpLinkSettings given; /* by the netdev's options */
    CpLinkSettings settings;
    CpLoss *loss; /* if it has a seed */
    CpPcap *pcap; /* optional */

    GPtrArray *peers;
    GHashTable *stations; /* a MAC address -> the peer that sends from it */
    CpLinkInfo counts;

    /* Frames for our guest.  The first stays until the NIC has taken it. */
    GQueue frames;
    size_t bytes;
    bool offered; /* the first is in the NIC's queue */
    int64_t busy_until_ns; /* when the last has passed the bandwidth limit */
    QEMUTimer *due;
    QEMUTimer *give_up; /* ends the first frame's wait for its epoch */

    /* During a capture: the frames that it saves */
    GPtrArray *saved;
    size_t saved_bytes;
    int64_t saved_below; /* the checkpoint's epoch; earlier frames are saved */
} CpLink;

static inline int64_t cp_link_delay_ns(const CpLinkSettings *settings)
{
    return settings->delay_us * SCALE_US;
}

static inline uint64_t cp_mac_number(const uint8_t *address)
{
    return (uint64_t)lduw_be_p(address) << 32 | (uint32_t)ldl_be_p(address + 2);
}

/* member.c */

/* The epoch that freeze-cp has last given; 0 if the VM is no member. */
int64_t cp_member_epoch(void);

/* link.c */

int64_t cp_links_epoch(void);
/* If @epoch is later than ours, move to it and tell the peers. */
void cp_links_advance(int64_t epoch);
CpLinkInfoList *cp_links_info(void);
/* The first link in net_clients from @nc on, or NULL. */
CpLink *cp_link_from(NetClientState *nc);
CpLink *cp_link_find(const char *id, Error **errp);

#define FOR_EACH_LINK(link) \
    for (CpLink *link = cp_link_from(QTAILQ_FIRST(&net_clients)); link; \
         link = cp_link_from(QTAILQ_NEXT(&link->nc, next)))

void cp_link_arrived(CpLink *link, CpPeer *from, int64_t epoch,
                     const uint8_t *data, size_t size);
/* For a load: empty the queue, then put back each of the saved frames. */
void cp_link_clear(CpLink *link);
void cp_link_restore(CpLink *link, int64_t due_ns, const void *data,
                     size_t size);

/* link-settings.c */

bool cp_link_settings_check(const CpLinkSettings *settings, Error **errp);
/* Also applies to the frames in flight. */
void cp_link_change(CpLink *link, const CpLinkSettings *new);

/* link-loss.c: loss that repeats after a load */

CpLoss *cp_loss_new(uint64_t seed);
void cp_loss_free(CpLoss *loss);
/*
 * A number below CP_PPM for each frame that arrives, which was sent in @epoch.
 * @saved says that it belongs before the checkpoint that is being captured.
 */
uint32_t cp_loss_draw(CpLoss *loss, const uint8_t *frame, int64_t epoch,
                      bool saved);
/* At the instant of the checkpoint with @epoch, which is 0 outside a group */
void cp_loss_freeze(CpLoss *loss, int64_t epoch);
/* Once all frames from before it have arrived.  @flows is an "a(ttt)". */
void cp_loss_save(CpLoss *loss, GVariantBuilder *flows);
/* Without @flows, it starts afresh. */
void cp_loss_load(CpLoss *loss, GVariantIter *flows);

/* link-pcap.c */

CpPcap *cp_pcap_open(const char *path, Error **errp);
void cp_pcap_close(CpPcap *pcap);
/* If this fails, it warns and writes no more. */
void cp_pcap_write(CpPcap *pcap, const void *frame, size_t size);

/* link-connect.c: free *@bound even on failure */

/* Takes the connection to the peer, and must free the listener. */
typedef void CpLinkListenerFunc(QIOChannel *channel, void *opaque);

CpLinkListener *cp_link_listener_new(const CpConnectOptions *opts,
                                     SocketAddress **bound, Error **errp);
void cp_link_listener_start(CpLinkListener *listener, CpLinkListenerFunc *found,
                            void *opaque);
void cp_link_listener_free(CpLinkListener *listener);
coroutine_fn QIOChannel *cp_link_call(const CpConnectOptions *opts,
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
/* Send our CpMemberState, if it has changed. */
void cp_peer_send_state(CpPeer *peer);
/* False if its guest still runs at the g_get_monotonic_time() @deadline. */
bool cp_peer_await_pause(CpPeer *peer, int64_t deadline);

/*
 * timeline.c: a load starts a new timeline.  Members are on the same one if
 * they have loaded the same checkpoint of their group, and none has run on it
 * before the others loaded it.  Only then do they get each other's frames, and
 * only then can they make a checkpoint together.
 */

const CpTimeline *cp_timeline(void);
/* Has the VM peers, and has it joined a group, or will it by @loading? */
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
/* From now on, follow the run state and tell the peers of its changes. */
void cp_timeline_follow(void);
CpMemberState cp_timeline_state(void);
void cp_timeline_heard(const CpMemberState *peer);

/* clocks.c: leaving host time out of a member's clocks */

/* Stop QEMU's own clocks, which under TCG are all that a guest has.  Nests. */
void cp_clocks_stop(void);
void cp_clocks_resume(void);
/* May they stop while vCPUs run?  Only if the guest has no other clock. */
bool cp_clocks_can_stop(void);
CpPauseFunc cp_clocks_pause_step;

/* late-wake.c: start hiding the host's delays; stop in @ms.  These nest. */
void cp_hide_late_wakes(void);
void cp_show_late_wakes_in(int64_t ms);

/* cold-start.c: whether the time that TCG needs to warm up is left out */
void cp_hide_cold_start(bool hide);

#endif
