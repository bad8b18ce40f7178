# QEMU's meson.build enters this folder, as "cp", once it has its own sources.
#
# SPDX-License-Identifier: GPL-2.0-or-later

subdir('checkpoint/store')

# qemu-cp links these too.
cp_shared_files = files(
  'block/digest.c',
  'checkpoint/description.c',
  'checkpoint/group.c',
  'checkpoint/loop.c',
  'checkpoint/paging.c',
)

specific_ss.add(when: 'CONFIG_SYSTEM_ONLY', if_true: [cp_store_deps, cp_store_files, cp_shared_files, files(
  'accel/counter.c',
  'accel/cpu-features.c',
  'accel/cpu-state.c',
  'accel/kvm-log.c',
  'accel/kvm-tsc.c',
  'accel/ram-log.c',
  'accel/vcpu.c',
  'block/backing.c',
  'block/disk-capture.c',
  'block/disk-copy.c',
  'block/disk-load.c',
  'block/disks.c',
  'block/image.c',
  'block/overlay.c',
  'block/share.c',
  'block/tracker.c',
  'checkpoint/capture.c',
  'checkpoint/cmdline.c',
  'checkpoint/copier.c',
  'checkpoint/engine.c',
  'checkpoint/heat.c',
  'checkpoint/keep.c',
  'checkpoint/lazy.c',
  'checkpoint/load.c',
  'checkpoint/machine.c',
  'checkpoint/member.c',
  'checkpoint/pager.c',
  'checkpoint/pause.c',
  'checkpoint/ram-capture.c',
  'checkpoint/ram-changes.c',
  'checkpoint/ram-load.c',
  'checkpoint/recovery.c',
  'checkpoint/regions.c',
  'checkpoint/restore.c',
  'checkpoint/session.c',
  'checkpoint/stage.c',
  'checkpoint/view.c',
  'checkpoint/worker.c',
  'hw/boot-files.c',
  'hw/boot.c',
  'hw/clock.c',
  'hw/hardware.c',
  'hw/port.c',
  'hw/pvclock.c',
  'migration/arrays.c',
  'migration/devices.c',
  'migration/rollback.c',
  'monitor/hmp-cmds.c',
  'monitor/qmp-cmds.c',
  'net/hold.c',
  'net/link.c',
  'net/link-peer.c',
  'net/link-state.c',
  'net/sink.c',
  'replay/chardev.c',
  'replay/log.c',
  'replay/net.c',
  'replay/vcpu.c',
  'sim/goal.c',
  'sim/leg.c',
  'sim/match.c',
  'sim/plugins.c',
  'sim/verify.c',
)])

subdir('plugins')
subdir('tests/unit')
subdir('tests/bench')
