/*
 * Holding back a guest's input until it has heard of its new generation id
 *
 * Linux reseeds in a kernel thread, some time after the interrupt, and a
 * command that is typed at once can draw its random numbers before that.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "chardev/char-fe.h"
#include "checkpoint/hooks.h"
#include "net/net.h"
#include "qemu/timer.h"
#include "generation.h"
#include "vmgenid.h"

#define POLL_US 250
/* For a guest that hangs, whose console is then of special interest */
#define PATIENCE_US (10 * G_USEC_PER_SEC)

bool cp_input_held;

/* It runs on the guest's clock, and so rests while the VM is paused. */
static QEMUTimer *timer;
static int64_t deadline_us;

bool cp_input_holds_packet(NetClientState *sender, NetClientState *receiver)
{
    /* A group's link delivers each frame at the time that it was saved with. */
    return cp_input_held && receiver->info->type == NET_CLIENT_DRIVER_NIC &&
           sender && sender->info->type != NET_CLIENT_DRIVER_CP_LINK;
}

static int accept_input(Object *obj, void *unused)
{
    Chardev *chr = CHARDEV(obj);

    if (chr->be) {
        qemu_chr_fe_accept_input(chr->be);
    }
    return 0;
}

static void accept_packets(NICState *nic, void *unused)
{
    for (int i = 0; i < MAX(nic->conf->peers.queues, 1); i++) {
        qemu_flush_queued_packets(qemu_get_subqueue(nic, i));
    }
}

void cp_generation_release_input(void)
{
    if (cp_input_held) {
        cp_input_held = false;
        timer_del(timer);
        object_child_foreach(object_get_container("chardevs"), accept_input,
                             NULL);
        qemu_foreach_nic(accept_packets, NULL);
    }
}

static void poll_guest(void *unused)
{
    int64_t now = qemu_clock_get_us(QEMU_CLOCK_VIRTUAL);

    if (cp_vmgenid_was_heard() || now > deadline_us) {
        cp_generation_release_input();
    } else {
        timer_mod(timer, now + POLL_US);
    }
}

void cp_generation_hold_input(void)
{
    timer = timer ?: timer_new_us(QEMU_CLOCK_VIRTUAL, poll_guest, NULL);
    deadline_us = qemu_clock_get_us(QEMU_CLOCK_VIRTUAL) + PATIENCE_US;
    cp_input_held = true;
    poll_guest(NULL);
}
