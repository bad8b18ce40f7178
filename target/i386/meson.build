# SPDX-License-Identifier: GPL-2.0-or-later

cp_shared_files += files('page-tables.c')
cp_ss.add(files(
  'apic-timer.c',
  'board.c',
  'clock.c',
  'cpu-copy.c',
  'cpu-features.c',
  'cpu-state.c',
  'kvm-breakpoints.c',
  'kvm-fault-cost.c',
  'kvm-shadow.c',
  'kvm-tsc.c',
  'pvclock.c',
  'tasks.c',
  'topology.c',
  'vcpu.c',
))
