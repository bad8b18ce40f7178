/*
 * What the parts and the features define, for registry.c alone
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_REGISTRY_H
#define CP_REGISTRY_H

#include "cp/checkpoint/engine/capture.h"
#include "cp/checkpoint/engine/load.h"

extern const CpCaptureOps cp_capture_counter, cp_capture_debug_view,
    cp_capture_devices, cp_capture_disks, cp_capture_fw_cfg_files,
    cp_capture_fw_cfg_items, cp_capture_hold_output, cp_capture_links,
    cp_capture_machine, cp_capture_native, cp_capture_ram, cp_capture_refusals,
    cp_capture_replay, cp_capture_reset_images, cp_capture_throttling;

extern const CpLoadOps cp_load_devices, cp_load_disks, cp_load_fragments,
    cp_load_fw_cfg_files, cp_load_fw_cfg_items, cp_load_generation,
    cp_load_links, cp_load_machine, cp_load_nic_addresses, cp_load_ram,
    cp_load_reset_images, cp_load_vmgenid;

extern const CpListener cp_counter_listener, cp_devices_listener,
    cp_disks_listener, cp_generation_listener, cp_group_listener,
    cp_machine_listener, cp_native_listener, cp_origin_listener,
    cp_port_listener, cp_ram_listener, cp_recovery_listener, cp_replay_listener,
    cp_sim_listener, cp_travel_listener;

#endif
