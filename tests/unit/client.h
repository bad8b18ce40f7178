/*
 * One of several hosts that have mounted a disk over NFS
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef TESTS_UNIT_CLIENT_H
#define TESTS_UNIT_CLIENT_H

#include "disk.h"

typedef struct Client {
    Disk *disk;
    /* The server refuses writes, which the client learns only later. */
    bool over_quota;
    /* Runs at the first moment at which another host could edit the catalog. */
    void (*after_unlock)(void *opaque);
    void *opaque;
} Client;

/* The store has a cache of its own, and must not outlive @client. */
CpStore *client_create_store(Client *client, Error **errp);

#endif
