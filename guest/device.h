/*
 * What the files of libqemucp share
 *
 * SPDX-License-Identifier: MIT
 */

#ifndef QEMUCP_DEVICE_H
#define QEMUCP_DEVICE_H

#include <stdint.h>
#include "port.h"
#include "qemucp.h"

#pragma GCC visibility push(hidden)

/* Keep other threads and processes off the registers.  0, or -1 with errno. */
int qemucp_port_lock(void);
void qemucp_port_unlock(void);
void qemucp_port_write(unsigned int offset, uint64_t value);
/* Run it.  Returns CP_PORT_DONE, CP_PORT_RESUMED, or -1 with errno. */
int qemucp_port_command(uint64_t command);

/* Pinning memory to its physical pages.  Each pinned range takes a slot. */

#define QEMUCP_PINS CP_PORT_MAX_REGIONS
#define QEMUCP_PIN_MAX ((size_t)1 << 30)

/* @addr and @len must be whole pages.  Returns 0, or -1 with errno. */
int qemucp_pin(unsigned int slot, void *addr, size_t len);
void qemucp_unpin(unsigned int slot);
/* Call this in the child of a fork, since the pins are its parent's. */
void qemucp_forget_pins(void);
/* The frame numbers of @count pages, for free(); or NULL with errno. */
uint64_t *qemucp_frames(const void *addr, size_t count);
/* The port's key for the region in @slot; with -1, for all of this process. */
uint64_t qemucp_key(int slot);

#pragma GCC visibility pop

#endif
