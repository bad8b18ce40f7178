# SPDX-License-Identifier: GPL-2.0-or-later

cp_ss.add(files(
  'apic-timer.c',
  'boot-files.c',
  'boot-images.c',
  'boot.c',
  'clock.c',
  'hardware.c',
  'port.c',
  'pvclock.c',
  'refusals.c',
))
