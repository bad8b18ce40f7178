# SPDX-License-Identifier: GPL-2.0-or-later

executable('qemu-cp', cp_store_files, cp_shared_files, genh, files(
  'info.c',
  'list.c',
  'output.c',
  'prune.c',
  'qemu-cp.c',
  'select.c',
  'stats.c',
  'table.c',
  'verify.c',
), link_args: '@block.syms', link_depends: block_syms,
   dependencies: [authz, block, crypto, io, qom, qemuutil, cp_store_deps],
   install: true)
