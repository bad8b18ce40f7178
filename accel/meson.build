# SPDX-License-Identifier: GPL-2.0-or-later

cp_ss.add(files(
  'cold-start.c',
  'counter.c',
  'cpu-features.c',
  'cpu-state.c',
  'kvm-breakpoints.c',
  'kvm-log.c',
  'kvm-shadow.c',
  'kvm-tsc.c',
  'late-wake.c',
  'ram-log.c',
  'ram-shared.c',
  'standstill.c',
  'topology.c',
  'vcpu.c',
))
