/*
 * Part of block/block-backend.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "checkpoint/replay.h"

static void cp_await_request(void *opaque)
{
    BlkAioEmAIOCB *acb = opaque;

    AIO_WAIT_WHILE(NULL, acb->rwco.ret == NOT_DONE);
    acb->has_returned = true;
    blk_aio_complete(acb);
}

/*
 * In a recording and its replay, a request completes right after the
 * instruction that made it, however long the host takes.  Until has_returned is
 * set, its coroutine leaves the completion to us.
 */
static bool cp_replay_takes_request(BlkAioEmAIOCB *acb)
{
    if (cp_replay_on) {
        replay_bh_schedule_oneshot_event(qemu_get_current_aio_context(),
                                         cp_await_request, acb);
    }
    return cp_replay_on;
}
