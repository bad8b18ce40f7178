# SPDX-License-Identifier: GPL-2.0-or-later

cp_ss.add(files(
  'kvm/counter.c',
  'kvm/slots.c',
  'throttle.c',
  'timers.c',
))
