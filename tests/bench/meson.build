# SPDX-License-Identifier: GPL-2.0-or-later

alias_target('cp-bench',
  executable('age-store', 'age-store.c', cp_store_files, genh,
             dependencies: [qemuutil, cp_store_deps], build_by_default: false))
