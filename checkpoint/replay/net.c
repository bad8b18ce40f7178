/*
 * Logging the packets that a guest receives
 *
 * Unlike filter-replay, this also hides a full back end from the guest, since a
 * replay could not know when it was full.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "net/filter.h"
#include "net/net.h"
#include "qapi/error.h"
#include "qemu/iov.h"
#include "qom/object_interfaces.h"
#include "system/replay.h"
#include "system/runstate.h"
#include "replay.h"

#define TYPE_CP_FILTER "cp-replay-filter"
OBJECT_DECLARE_SIMPLE_TYPE(CpFilter, CP_FILTER)

/* Nothing empties a stopped VM's event queue, so drop packets beyond this. */
#define PACKETS_WHILE_STOPPED 1000

struct CpFilter {
    NetFilterState parent;
    ReplayNetState *log;
    uint64_t while_stopped;
};

static ssize_t filter_receive(NetFilterState *nf, NetClientState *sender,
                              unsigned flags, const struct iovec *iov,
                              int iovcnt, NetPacketSent *sent_cb)
{
    CpFilter *f = CP_FILTER(nf);

    if (replay_mode == REPLAY_MODE_RECORD && sender == nf->netdev) {
        f->while_stopped = runstate_is_running() ? 0 : f->while_stopped + 1;
        if (f->while_stopped <= PACKETS_WHILE_STOPPED) {
            replay_net_packet_event(f->log, flags, iov, iovcnt);
        }
    } else if (replay_mode == REPLAY_MODE_RECORD) {
        qemu_netfilter_pass_to_next(sender, flags, iov, iovcnt, nf);
    }
    return iov_size(iov, iovcnt);
}

static void add_filter(NICState *nic, void *opaque)
{
    NetClientState *peer = qemu_get_queue(nic)->peer;
    g_autofree char *id = NULL;

    if (!peer) {
        return;
    }
    id = g_strconcat("cp-replay-", peer->name, NULL);
    if (!object_resolve_path_component(object_get_objects_root(), id)) {
        object_new_with_props(TYPE_CP_FILTER, object_get_objects_root(), id,
                              &error_fatal, "netdev", peer->name, NULL);
    }
}

void cp_replay_net_init(void)
{
    qemu_foreach_nic(add_filter, NULL);
}

static void purge(NICState *nic, void *opaque)
{
    NetClientState *nc = qemu_get_queue(nic);

    if (nc->peer) {
        qemu_purge_queued_packets(nc->peer);
    }
    nc->receive_disabled = false;
}

void cp_replay_net_purge(void)
{
    qemu_foreach_nic(purge, NULL);
}

static void filter_setup(NetFilterState *nf, Error **errp)
{
    if (!cp_replay_on) {
        error_setg(errp, TYPE_CP_FILTER " is only for exact recordings");
        return;
    }
    CP_FILTER(nf)->log = replay_register_net(nf);
}

/* Queued replay events point to the filter. */
static bool filter_can_be_deleted(UserCreatable *uc)
{
    return false;
}

bool cp_replay_can_delete_netdev(NetClientState *nc, Error **errp)
{
    NetFilterState *nf;

    QTAILQ_FOREACH(nf, &nc->filters, next) {
        if (object_dynamic_cast(OBJECT(nf), TYPE_CP_FILTER)) {
            error_setg(errp, "Netdev '%s' cannot be deleted under record/"
                       "replay, whose log refers to it", nc->name);
            return false;
        }
    }
    return true;
}

static void filter_class_init(ObjectClass *oc, void *data)
{
    NETFILTER_CLASS(oc)->setup = filter_setup;
    NETFILTER_CLASS(oc)->receive_iov = filter_receive;
    USER_CREATABLE_CLASS(oc)->can_be_deleted = filter_can_be_deleted;
}

static const TypeInfo filter_types[] = {
    {
        .name = TYPE_CP_FILTER,
        .parent = TYPE_NETFILTER,
        .instance_size = sizeof(CpFilter),
        .class_init = filter_class_init,
    },
};

DEFINE_TYPES(filter_types)
