/*
 * The parts of a VM and the features, in the order in which the engine calls
 *
 * This is the only file that names them all.  For a feature that is left out of
 * the build, stubs/ has entries that do nothing.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "registry.h"

const CpCaptureOps *const cp_capture_parts[] = {
    &cp_capture_machine,
    /* Saving the devices may write to RAM, and fetches the registers. */
    &cp_capture_devices,
    &cp_capture_debug_view,
    &cp_capture_fw_cfg_items,
    &cp_capture_fw_cfg_files,
    &cp_capture_reset_images,
    &cp_capture_counter,
    &cp_capture_disks,
    /* It changes fastest, so it is the last to be copied ahead. */
    &cp_capture_ram,
    &cp_capture_hold_output,
    &cp_capture_links,
    &cp_capture_refusals,
    /* It changes the devices, once all else is secured. */
    &cp_capture_replay,
    /* It writes to the replay log that has just begun. */
    &cp_capture_native,
    /* It has to see what the steps of the disks have drained. */
    &cp_capture_throttling,
    NULL
};

const CpLoadOps *const cp_load_parts[] = {
    &cp_load_machine,
    /* After a reset, some devices have to be loaded before RAM is repaired. */
    &cp_load_devices,
    &cp_load_nic_addresses,
    /* They have to be read before RAM is overwritten. */
    &cp_load_fragments,
    &cp_load_ram,
    &cp_load_vmgenid,
    &cp_load_fw_cfg_items,
    &cp_load_fw_cfg_files,
    &cp_load_reset_images,
    &cp_load_disks,
    &cp_load_links,
    /* It changes RAM and fw_cfg, once the others are done with them. */
    &cp_load_generation,
    NULL
};

const CpListener *const cp_listeners[] = {
    &cp_group_listener,
    &cp_recovery_listener,
    &cp_replay_listener,
    &cp_native_listener,
    &cp_sim_listener,
    &cp_travel_listener,
    &cp_port_listener,
    &cp_machine_listener,
    &cp_devices_listener,
    &cp_generation_listener,
    &cp_counter_listener,
    &cp_ram_listener,
    &cp_origin_listener,
    &cp_disks_listener,
    NULL
};
