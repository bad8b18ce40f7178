# SPDX-License-Identifier: GPL-2.0-or-later

cp_ss.add(files(
  'chardev.c',
  'log.c',
  'net.c',
  'vcpu.c',
))
