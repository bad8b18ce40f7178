/*
 * What QEMU's own files call; see patches/
 *
 * They need the BQL unless they say otherwise.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_HOOKS_H
#define CHECKPOINT_HOOKS_H

#include "qapi/qapi-types-checkpoint.h"

struct APICCommonState;
struct BlockdevOptions;
struct Netdev;

/*
 * -load-cp and -start-cp: parse them, adjust -blockdev and -drive for the
 * load, carry them out.
 */
void cp_cmdline_parse(const char *arg);
void cp_cmdline_parse_start(const char *arg);
void cp_cmdline_share_blockdev(struct BlockdevOptions *blockdev);
void cp_cmdline_share_drives(void);
void cp_cmdline_load(void);
/* Is there a -load-cp that is yet to be carried out? */
bool cp_cmdline_loading(void);

/* Before the machine is built. */
void cp_machine_init(void);
/* Each reset copies @data, which stays as it is, and zeros up to @size. */
void cp_boot_note_image(uint64_t address, uint64_t size, const void *data,
                        size_t data_size);

int cp_net_init_link(const struct Netdev *netdev, const char *name,
                     NetClientState *peer, Error **errp);
int cp_net_init_sink(const struct Netdev *netdev, const char *name,
                     NetClientState *peer, Error **errp);

/* Take the closing checkpoint before QEMU exits. */
void cp_shutdown(void);
/* After that: @status, or 1 if the guest's work could not be saved. */
int cp_exit_status(int status);

/*
 * Is the VM stopped only for a checkpoint?  A run state handler must then lose
 * neither time nor data.
 */
bool cp_in_pause(void);

/*
 * Is this a load that has written just the pages that differ, and sees to their
 * translated code?
 */
bool cp_rolling_back(void);
/* Is this the reset within a load, which must not take a device away? */
bool cp_load_resetting(void);
/* In a load: the count that the timer goes on from, or 0 if none is known. */
uint32_t cp_apic_loaded_count(struct APICCommonState *apic);
/* May the caller do the vCPU thread's work itself? */
bool cp_run_for_cpu(CPUState *cpu);

/* Around the wait of a vCPU's thread for work. */
void cp_vcpu_sleeps(void);
void cp_vcpu_wakes(void);
/* Around any thread's wait for the BQL; the second only if the first says. */
bool cp_vcpu_wants_bql(void);
void cp_vcpu_has_bql(void);

/* True if a recovery takes over.  Needs no BQL. */
bool cp_guest_crashed(CpCrash crash);

/* True if hold-output has taken the packet. */
bool cp_hold_packet(NetClientState *sender, unsigned flags,
                    const struct iovec *iov, int iovcnt);

/* May the device's ioeventfds stay as they are in this change of run state? */
bool cp_virtio_keeps_notifiers(VirtIODevice *vdev);

/* A lazy load must no longer bring these pages in.  Needs no BQL. */
void cp_ram_before_discard(RAMBlock *rb, uint64_t start, size_t length);

/* Count guest RAM as written, which QEMU changed through a host pointer. */
void cp_ram_mark_host(void *host, size_t size);

#endif
