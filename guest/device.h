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
/* Wait for its end.  0, 1, or -1 with errno. */
int qemucp_port_command(uint64_t command);

/* Pins: memory that keeps its physical pages, in one of a few slots */

#define QEMUCP_PINS CP_PORT_MAX_REGIONS
#define QEMUCP_PIN_MAX ((size_t)1 << 30)

/* For whole pages.  0, or -1 with errno. */
int qemucp_pin(unsigned int slot, void *addr, size_t len);
void qemucp_unpin(unsigned int slot);
/* In the child of a fork. */
void qemucp_forget_pins(void);
/* The physical numbers of @count pages, or NULL.  The caller frees them. */
uint64_t *qemucp_frames(const void *addr, size_t count, int *shared);
/* For the port: that of a slot, or of all the process's if that is -1. */
uint64_t qemucp_key(int slot);

#pragma GCC visibility pop

#endif
