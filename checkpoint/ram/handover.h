/*
 * A file that has no name, handed from process to process of one user
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_RAM_HANDOVER_H
#define CP_RAM_HANDOVER_H

typedef struct CpHandover CpHandover;

/*
 * Get the file from a process that has joined under @name, waiting while it is
 * being made.  If there is no such process, the caller is the one to make it.
 */
CpHandover *cp_handover_join(const char *name, Error **errp);
/* -1 if the file is yet to be made. */
int cp_handover_file(const CpHandover *handover);
/* The file is complete.  This takes @fd. */
void cp_handover_offer(CpHandover *handover, int fd);
/* If that was never called, one of those who wait makes the file instead. */
void cp_handover_leave(CpHandover *handover);

#endif
