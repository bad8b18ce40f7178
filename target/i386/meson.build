# SPDX-License-Identifier: GPL-2.0-or-later

cp_ss.add(when: 'TARGET_X86_64', if_true: [capstone, files(
  'apic-timer.c',
  'board.c',
  'branches.c',
  'clock.c',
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
)])
