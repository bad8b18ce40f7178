# QEMU's meson.build enters this folder, as "cp", once it has its own sources.
#
# SPDX-License-Identifier: GPL-2.0-or-later

subdir('checkpoint/store')

# qemu-cp links these too.
cp_shared_files = files(
  'block/digest.c',
  'block/journal.c',
  'block/overlay-file.c',
  'block/sealed-tree.c',
  'block/sealed.c',
  'checkpoint/description.c',
  'checkpoint/group.c',
  'checkpoint/loop.c',
  'checkpoint/paging.c',
)

cp_ss = ss.source_set()
cp_ss.add(cp_store_deps, cp_store_files, cp_shared_files)
subdir('accel')
subdir('block')
subdir('checkpoint')
subdir('hw')
subdir('migration')
subdir('monitor')
subdir('net')
subdir('replay')
subdir('sim')
specific_ss.add_all(when: 'CONFIG_SYSTEM_ONLY', if_true: cp_ss)

subdir('plugins')
subdir('tests/unit')
subdir('tests/bench')
