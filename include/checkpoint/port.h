/*
 * What the engine tells the guest's port.  It needs the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_PORT_H
#define CHECKPOINT_PORT_H

/* A checkpoint has been loaded, and the guest that was asking is gone. */
void cp_port_loaded(void);

#endif
