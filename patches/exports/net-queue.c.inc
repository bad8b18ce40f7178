/*
 * Part of net/queue.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "checkpoint/exports.h"

void cp_net_queue_complete(NetQueue *queue, NetClientState *from)
{
    NetPacket *packet;

    QTAILQ_FOREACH(packet, &queue->packets, entry) {
        NetPacketSent *sent_cb = packet->sent_cb;

        if (queue->nq_count > queue->nq_maxlen) {
            qemu_net_queue_purge(queue, from);
            return;
        }
        if (packet->sender == from && sent_cb) {
            packet->sent_cb = NULL;
            sent_cb(from, packet->size);
        }
    }
}
