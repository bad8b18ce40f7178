# SPDX-License-Identifier: GPL-2.0-or-later

alias_target('cp-unit-tests',
  executable('test-store', 'test-store.c', cp_store_files, genh,
             dependencies: [qemuutil, cp_store_deps], build_by_default: false))
