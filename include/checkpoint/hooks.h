/*
 * What QEMU's own files call, apart from the hooks of optional features
 *
 * They need the BQL unless they say otherwise.  stubs/ has them for the targets
 * and tools that are built without checkpoints.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_HOOKS_H
#define CHECKPOINT_HOOKS_H

#include "qemu/atomic.h"

struct Aml;
struct APICCommonState;
struct BlockdevOptions;
struct Netdev;

/* Start-up and exit */

/* @option is "load-cp" or "start-cp". */
void cp_cmdline_parse(const char *option, const char *arg);
/* Keep -load-cp from writing to the images of -blockdev and -drive. */
void cp_cmdline_share_blockdev(struct BlockdevOptions *blockdev);
void cp_cmdline_share_drives(void);
/* Before the machine is built. */
void cp_init(void);
/* Once it is built: carry out both options. */
void cp_cmdline_run(void);
/* Take the closing checkpoint before QEMU exits. */
void cp_shutdown(void);
/* After that: @status, or 1 if the guest's work could not be saved. */
int cp_exit_status(int status);

/* Stopping and resuming */

/*
 * The VM is stopped only for a checkpoint.  A run state handler must then lose
 * neither time nor data.
 */
extern bool cp_in_pause;
/* A load is writing just the pages that differ, and drops their TCG code. */
extern bool cp_rolling_back;
/* The reset in progress is within a load, and must not take a device away. */
extern bool cp_load_resetting;
/* A device is loading its state from a checkpoint, and not from a migration. */
extern bool cp_section_loading;

/* May the device's ioeventfds stay as they are in this change of run state? */
bool cp_virtio_leaves_notifiers(VirtIODevice *vdev);
/* May the caller do the vCPU thread's work itself? */
bool cp_run_for_cpu(CPUState *cpu);
/* Before and after a vCPU's thread waits for work. */
void cp_vcpu_sleeps(bool sleeps);
/* Must the vCPUs stay stopped, as the main loop will stop or reset them? */
bool cp_guest_request_stops_vcpus(void);
/* Refuse "cont" while an image is in the middle of a rollback. */
bool cp_may_resume(Error **errp);

/* Memory */

/* A memory back end has mapped @mr, and nothing has written to it yet. */
bool cp_ram_backend_mapped(MemoryRegion *mr, Error **errp);
/* A lazy load must no longer bring these pages in.  Needs no BQL. */
void cp_ram_before_discard(RAMBlock *rb, uint64_t start, size_t length);
/* Count guest RAM as written, which QEMU changed through a host pointer. */
void cp_ram_mark_host(void *host, size_t size);
/*
 * A reset is about to copy @data, which stays as it is until the next, and
 * zeros up to @size.  False if a loaded checkpoint boots from other images.
 */
bool cp_reset_wants_image(uint64_t address, uint64_t size, const void *data,
                          size_t data_size);

/* Set while a lazy load may fail, or has failed. */
extern bool (*cp_lazy_output_check)(const struct iovec *iov, int iovcnt);

/*
 * Has a page failed to load, so that nothing may leave the VM any more?  Brings
 * in the pages of @iov first.  Any thread may call this.
 */
static inline bool cp_lazy_bars_output(const struct iovec *iov, int iovcnt)
{
    typeof(cp_lazy_output_check) check = qatomic_read(&cp_lazy_output_check);

    return check && check(iov, iovcnt);
}

static inline bool cp_lazy_bars_buffer(const void *buf, size_t size)
{
    return cp_lazy_bars_output(&(struct iovec) { (void *)buf, size }, 1);
}

/* Disks and networks */

/* Before a device gets @blk: finish a rollback that a crash has cut short. */
bool cp_drive_attaches(BlockBackend *blk, Error **errp);

/*
 * False if QEMU's own plain overlay of -snapshot will do for @bs.  Otherwise
 * *@overlay is an encrypted one on top of @bs, or NULL with @errp set.  @flags
 * and @options are those that QEMU would open its own with.
 */
typedef bool CpSnapshotHook(BlockDriverState *bs, int flags, QDict *options,
                            BlockDriverState **overlay, Error **errp);
extern CpSnapshotHook *cp_snapshot_hook; /* or NULL */

int cp_net_init_sink(const struct Netdev *netdev, const char *name,
                     NetClientState *peer, Error **errp);

/* A NIC has the address @mac without the user's having asked for it. */
void cp_mac_not_chosen(const uint8_t *mac);

/* The generation id */

/* Does the load in progress decide by itself what vmgenid tells the guest? */
bool cp_generation_is_handled(void);
/* Describe the device below the node @bus of a device tree. */
void cp_vmgenid_add_node(void *fdt, const char *bus, uint32_t address,
                         uint32_t irq);
/* The same in ACPI.  @base and @first_irq are those of the platform bus. */
void cp_vmgenid_add_aml(struct Aml *scope, DeviceState *bus, uint64_t base,
                        uint32_t first_irq);
/* Consoles and NICs take no input until the guest has heard of its new id. */
extern bool cp_input_held;
bool cp_input_holds_packet(NetClientState *sender, NetClientState *receiver);

/* The vCPUs */

/* KVM's code has written gdb's breakpoint at @pc, over the byte @saved. */
void cp_breakpoint_inserted(CPUState *cpu, uint64_t pc, uint8_t saved);
/* In a load: the count that the timer goes on from, or 0 if none is known. */
uint32_t cp_apic_loaded_count(struct APICCommonState *apic);
/* Under TCG, from any vCPU thread: true if a load has taken over the TSC. */
bool cp_clock_tsc(uint64_t *tsc);
/* Likewise: the guest writes to an MSR that TCG does not know. */
void cp_clock_wrmsr(CPUState *cpu, uint32_t msr, uint64_t value);
/* For performance counters.  Without -icount, one runs in each nanosecond. */
uint64_t cp_clock_instructions(void);

#endif
