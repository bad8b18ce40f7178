# SPDX-License-Identifier: GPL-2.0-or-later

# ASan would need QEMU's coroutines built for it.
cp_sanitize = ['-fsanitize=leak,undefined', '-fno-sanitize-recover=all']

cp_choice_test = []
if is_variable('cp_choice_file')
  cp_choice_test = [cp_choice_file, 'test-choice.c']
endif

alias_target('cp-engine-tests',
  executable('test-engine', 'fake.c', 'main.c', cp_choice_test,
             'test-engine.c', 'test-hot-pages.c', 'test-overlap.c',
             'test-regions.c',
             cp_engine_files, cp_store_files, cp_duration_file, genh,
             '../../checkpoint/format/description.c',
             '../../checkpoint/format/group.c',
             '../../checkpoint/format/json-output.c',
             '../../checkpoint/ram/hot-pages.c',
             '../../checkpoint/ram/regions.c',
             c_args: cp_sanitize, link_args: cp_sanitize,
             dependencies: [crypto, io, migration, qom, qemuutil,
                            cp_store_deps],
             build_by_default: false))
