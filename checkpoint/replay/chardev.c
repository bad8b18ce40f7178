/*
 * What stands between a device and its character back end under record/replay
 *
 * Stock replay logs every back end, monitors too, by the order of the command
 * line.  This logs what reaches the guest, by the order of its devices.  Output
 * always succeeds and the line never changes, so neither needs a log.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "chardev/char-fe.h"
#include "system/replay.h"
#include "replay/replay-internal.h"
#include "replay.h"

#define TYPE_CP_CHARDEV "chardev-cp-replay"
OBJECT_DECLARE_SIMPLE_TYPE(CpChardev, CP_CHARDEV)

struct CpChardev {
    Chardev parent;
    CharBackend backend;
};

bool cp_replay_muted;

static int proxy_write(Chardev *chr, const uint8_t *buf, int len)
{
    if (!cp_replay_muted) {
        qemu_chr_fe_write_all(&CP_CHARDEV(chr)->backend, buf, len);
    }
    return len;
}

static void proxy_accept_input(Chardev *chr)
{
    qemu_chr_fe_accept_input(&CP_CHARDEV(chr)->backend);
}

/* Input that is still queued as an event may fill the device, so wait. */
static int proxy_can_read(void *chr)
{
    return replay_mode == REPLAY_MODE_RECORD && !replay_has_events()
           ? qemu_chr_be_can_write(chr) : 0;
}

static void proxy_read(void *chr, const uint8_t *buf, int len)
{
    replay_chr_be_write(chr, buf, len);
}

Chardev *cp_replay_chardev(Chardev *backend)
{
    CpChardev *proxy;

    if (!cp_replay_on) {
        return backend;
    }
    proxy = CP_CHARDEV(object_new(TYPE_CP_CHARDEV));
    if (!qemu_chr_fe_init(&proxy->backend, backend, NULL)) {
        /* The back end is in use; the caller fails on it too, and says so. */
        object_unref(proxy);
        return backend;
    }
    proxy->parent.label = g_strdup(backend->label);
    proxy->parent.be_open = true;
    replay_register_char_driver(CHARDEV(proxy));
    qemu_chr_fe_set_handlers(&proxy->backend, proxy_can_read, proxy_read, NULL,
                             NULL, proxy, NULL, true);
    return CHARDEV(proxy);
}

static void proxy_class_init(ObjectClass *oc, void *data)
{
    ChardevClass *cc = CHARDEV_CLASS(oc);

    cc->internal = true;
    cc->chr_write = proxy_write;
    cc->chr_accept_input = proxy_accept_input;
}

static const TypeInfo proxy_types[] = {
    {
        .name = TYPE_CP_CHARDEV,
        .parent = TYPE_CHARDEV,
        .instance_size = sizeof(CpChardev),
        .class_init = proxy_class_init,
    },
};

DEFINE_TYPES(proxy_types)
