/*
 * Asking for memory before it is needed
 *
 * QEMU ends when an allocation or the start of a thread fails.  Under a limit
 * on the address space or on committed memory, checkpoints therefore take
 * nothing large unless a reserve stays for all the small allocations.  Any
 * thread may call these.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_ROOM_H
#define CHECKPOINT_ROOM_H

/* Is there room for @bytes and for @threads more threads? */
bool cp_room_for(uint64_t bytes, int threads, Error **errp);
/* How many of @most more threads there is room for. */
int cp_room_threads(int most);

#endif
