# SPDX-License-Identifier: GPL-2.0-or-later

cp_block_files += files(
  'image-source.c',
  'image.c',
  'overlay-file.c',
  'scratch.c',
)
# An archive, so that tests/block/ can link its own build of these in its place.
block_ss.add(declare_dependency(
  link_with: static_library('cp-sealed', 'sealed-tree.c', 'sealed.c', genh,
                            dependencies: cp_store_deps,
                            build_by_default: false)))
cp_shared_files += files('journal.c')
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
