# QEMU's meson.build enters this folder, as "cp", once it has its own sources.
#
# SPDX-License-Identifier: GPL-2.0-or-later

subdir('checkpoint/store')

specific_ss.add(when: 'CONFIG_SYSTEM_ONLY', if_true: [cp_store_deps, cp_store_files, files(
  'accel/cpu-features.c',
  'accel/cpu-state.c',
  'accel/kvm-tsc.c',
  'accel/ram-log.c',
  'block/backing.c',
  'block/disk-capture.c',
  'block/disk-load.c',
  'block/disks.c',
  'block/image.c',
  'block/overlay.c',
  'block/share.c',
  'block/tracker.c',
  'checkpoint/capture.c',
  'checkpoint/cmdline.c',
  'checkpoint/engine.c',
  'checkpoint/keep.c',
  'checkpoint/load.c',
  'checkpoint/loop.c',
  'checkpoint/machine.c',
  'checkpoint/pause.c',
  'checkpoint/ram-capture.c',
  'checkpoint/ram-load.c',
  'checkpoint/stage.c',
  'checkpoint/worker.c',
  'hw/boot.c',
  'hw/clock.c',
  'hw/pvclock.c',
  'migration/devices.c',
  'monitor/hmp-cmds.c',
  'monitor/qmp-cmds.c',
)])

subdir('tests/unit')
