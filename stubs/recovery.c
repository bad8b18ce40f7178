/*
 * For a build without checkpoint/recovery/
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/recovery.h"
#include "stub.h"

static bool check_start(const CpStartOptions *opts, Error **errp)
{
    return !(opts->recover || opts->hold_output) ||
           stub_refuse("recovery", errp);
}

const CpListener cp_recovery_listener = { .check_start = check_start };
const CpCaptureOps cp_capture_hold_output;

STUB(bool cp_guest_crashed(CpCrash crash), false)
STUB(void cp_guest_heartbeat(void))
STUB(bool cp_hold_output_packet(NetClientState *sender, unsigned flags,
                                const struct iovec *iov, int iovcnt), false)
