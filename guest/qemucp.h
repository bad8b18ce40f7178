/*
 * libqemucp: checkpoints for a program in a Linux guest
 *
 * It needs -device checkpoint-port, and root.  Any thread may call any
 * function.  They return -1 and set errno if they fail:
 *
 *   ENODEV         there is no such device
 *   ENOTCONN       checkpointing is off
 *   EINVAL         a label is empty, all digits, not UTF-8 or over 255 bytes
 *   ENOENT         no checkpoint has that label, or no callbacks are left
 *   ENOSPC         too many labels or regions
 *   EFAULT         a region is not in the guest's RAM
 *   EOPNOTSUPP     a region is a shared mapping of a file on disk
 *   EACCES, EPERM  the caller is not root
 *   EIO            the host has failed
 *
 * SPDX-License-Identifier: MIT
 */

#ifndef QEMUCP_H
#define QEMUCP_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* 0 after taking one, 1 when resumed from it.  @label may be NULL. */
int qemucp_checkpoint(const char *label);
/* Returns only if it fails.  NULL is the checkpoint last taken or loaded. */
int qemucp_rollback(const char *label);

/*
 * qemucp_checkpoint() calls each @before, the last pushed first.  Then it calls
 * each @after, or if it was resumed each @restored, the first pushed first.
 * Any may be NULL.  None may push or pop.
 */
typedef void qemucp_callback(void *arg);
int qemucp_push_callbacks(qemucp_callback *before, qemucp_callback *after,
                          qemucp_callback *restored, void *arg);
int qemucp_pop_callbacks(void);

/*
 * Excluded memory is not saved, and reads as zeros after a load.  Persistent
 * memory is left alone by rollbacks to checkpoints taken after the call.  Both
 * last until qemucp_include() or the end of the process, and stay in RAM.
 */
int qemucp_exclude(void *addr, size_t len);
int qemucp_persist(void *addr, size_t len);
int qemucp_include(void *addr, size_t len);

/* The buffer of checkpoint-port,memdev=; or NULL, with ENXIO if it has none. */
void *qemucp_shared(size_t *len);

/*
 * Mark this thread, and every thread and program that it starts from now on, as
 * those that qemu-lab's "--only program" counts.  This needs no device.
 */
int qemucp_mark(void);

/* The guest counts as hung unless the next call comes in time.  0 ends that. */
int qemucp_heartbeat(unsigned int timeout_ms);

#ifdef __cplusplus
}
#endif

#endif
