# SPDX-License-Identifier: GPL-2.0-or-later

# ASan would need QEMU's coroutines built for it.
cp_sanitize = ['-fsanitize=undefined', '-fno-sanitize-recover=all']

alias_target('cp-block-tests',
  executable('test-sealed', 'test-sealed.c', 'ram-disk.c',
             '../../block/sealed.c', '../../block/sealed-tree.c',
             meson.project_source_root() / 'tests/unit/iothread.c', genh,
             c_args: cp_sanitize, link_args: cp_sanitize,
             dependencies: [authz, block, crypto, io, qom, qemuutil,
                            cp_store_deps],
             build_by_default: false))
