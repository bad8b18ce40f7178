# SPDX-License-Identifier: GPL-2.0-or-later

cp_shared_files += files(
  'image.c',
  'journal.c',
  'overlay-file.c',
  'sealed-tree.c',
  'sealed.c',
)
cp_ss.add(files(
  'backing-images.c',
  'disk-capture.c',
  'disk-copy.c',
  'disk-load.c',
  'disks.c',
  'identity.c',
  'overlay.c',
  'rewind.c',
  'share.c',
  'throttling.c',
  'tracker.c',
))
