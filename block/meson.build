# SPDX-License-Identifier: GPL-2.0-or-later

cp_ss.add(files(
  'backing.c',
  'disk-capture.c',
  'disk-copy.c',
  'disk-load.c',
  'disks.c',
  'identity.c',
  'image.c',
  'move.c',
  'overlay.c',
  'rewind.c',
  'share.c',
  'throttling.c',
  'tracker.c',
  'trust.c',
))
