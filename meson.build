# QEMU's meson.build enters this folder, as "cp", once it has its own sources.
#
# SPDX-License-Identifier: GPL-2.0-or-later

cp_ss = ss.source_set()
# Every program with QEMU's block layer gets these, for the driver "checkpoint".
cp_block_files = []
# qemu-cp links these too.
cp_shared_files = []

subdir('util')
subdir('checkpoint/store')
subdir('checkpoint/format')
subdir('checkpoint/engine')

subdir('accel')
subdir('block')
subdir('checkpoint/listing')
subdir('checkpoint/ram')
subdir('hw')
subdir('migration')
subdir('target')

# Each of these features can be left out; stubs/ then stands in for it.
subdir('checkpoint/group')
subdir('checkpoint/recovery')
subdir('checkpoint/replay')
subdir('checkpoint/sim')
subdir('checkpoint/travel')
subdir('hw/port')
subdir('target/i386/native')

subdir('monitor')
block_ss.add(cp_store_deps, cp_store_files, cp_block_files)
cp_ss.add(cp_store_deps, cp_shared_files, files('checkpoint/registry.c'))
specific_ss.add_all(when: ['CONFIG_SYSTEM_ONLY', 'TARGET_HAS_CHECKPOINTS'],
                    if_true: cp_ss)

subdir('plugins')
