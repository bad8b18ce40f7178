/*
 * The registers of -device checkpoint-port; docs/guest.md describes them
 *
 * SPDX-License-Identifier: MIT
 */

#ifndef QEMUCP_PORT_H
#define QEMUCP_PORT_H

#define CP_PORT_VENDOR 0x1234
#define CP_PORT_DEVICE 0x11c9
#define CP_PORT_SIZE 4096
#define CP_PORT_SHARED_BAR 2
#define CP_PORT_MAGIC 0x0150432d554d4551 /* "QEMU-CP", version 1 */

/* Offsets in BAR 0.  Each register takes only accesses of 8 bytes. */
enum {
    CP_PORT_ID = 0x00,
    CP_PORT_COMMAND = 0x08,
    CP_PORT_STATUS = 0x10,
    CP_PORT_HEARTBEAT = 0x18,
    CP_PORT_KEY = 0x20,
    CP_PORT_PAGES = 0x28,
    CP_PORT_BYTES = 0x30,
    CP_PORT_DROP = 0x38,
    CP_PORT_SHARED_SIZE = 0x40,
    CP_PORT_LABEL = 0x100,
};

enum {
    CP_PORT_CHECKPOINT = 1,
    CP_PORT_ROLLBACK,
    CP_PORT_EXCLUDE,
    CP_PORT_PERSIST,
};

enum {
    CP_PORT_DONE,
    CP_PORT_RESUMED,
    CP_PORT_BUSY,
    CP_PORT_OFF,
    CP_PORT_INVALID,
    CP_PORT_NOT_FOUND,
    CP_PORT_NOT_RAM,
    CP_PORT_TOO_MANY,
    CP_PORT_FAILED,
};

/* Not the device's: what a task has that qemucp_mark() has marked. */
#define CP_MARK_IO_PORT 0x108 /* x86: it may use just this port */
#define CP_MARK_ADDRESS 0x108 /* Arm: it has a watchpoint there */
#define CP_MARK_COUNTERS 2 /* RISC-V: so many count its TLB misses on stores */

#define CP_PORT_LABEL_SIZE 256
#define CP_PORT_PAGE 4096

/* The low bits of PAGES and of BYTES are a count, the others where to start. */
#define CP_PORT_PAGES_BITS 24
#define CP_PORT_BYTES_BITS 12

#define CP_PORT_MAX_LABELS 256
#define CP_PORT_MAX_REGIONS 256
#define CP_PORT_MAX_RUNS 262144 /* of adjacent pages, in all regions */
/* A region may have a fragment of a page at each end. */
#define CP_PORT_MAX_FRAGMENTS 2

#endif
