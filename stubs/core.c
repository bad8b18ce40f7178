/*
 * For the targets and the tools that are built without checkpoints
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "stub.h"

bool cp_in_pause, cp_rolling_back, cp_load_resetting, cp_input_held;
bool cp_section_loading;

void cp_cmdline_parse(const char *option, const char *arg)
{
    stub_refuse("checkpoints", &error_fatal);
}

int cp_net_init_sink(const struct Netdev *netdev, const char *name,
                     NetClientState *peer, Error **errp)
{
    stub_refuse("checkpoints", errp);
    return -1;
}

STUB(void cp_cmdline_share_blockdev(struct BlockdevOptions *blockdev))
STUB(void cp_cmdline_share_drives(void))
STUB(void cp_init(void))
STUB(void cp_cmdline_run(void))
STUB(void cp_shutdown(void))
STUB(int cp_exit_status(int status), status)
STUB(bool cp_virtio_leaves_notifiers(VirtIODevice *vdev), false)
STUB(bool cp_run_for_cpu(CPUState *cpu), false)
STUB(void cp_vcpu_sleeps(bool sleeps))
STUB(bool cp_guest_request_stops_vcpus(void), false)
STUB(bool cp_may_resume(Error **errp), true)
STUB(bool cp_ram_backend_mapped(MemoryRegion *mr, Error **errp), true)
STUB(void cp_ram_before_discard(RAMBlock *rb, uint64_t start, size_t length))
STUB(void cp_ram_mark_host(void *host, size_t size))
STUB(bool cp_reset_wants_image(uint64_t address, uint64_t size,
                               const void *data, size_t data_size), true)
STUB(bool cp_drive_attaches(BlockBackend *blk, Error **errp), true)
STUB(void cp_mac_not_chosen(const uint8_t *mac))
STUB(bool cp_generation_is_handled(void), false)
STUB(bool cp_input_holds_packet(NetClientState *sender,
                                NetClientState *receiver), false)
STUB(void cp_breakpoint_inserted(CPUState *cpu, uint64_t pc, uint8_t saved))
STUB(uint32_t cp_apic_loaded_count(struct APICCommonState *apic), 0)
STUB(bool cp_clock_tsc(uint64_t *tsc), false)
STUB(void cp_clock_wrmsr(CPUState *cpu, uint32_t msr, uint64_t value))
