# SPDX-License-Identifier: GPL-2.0-or-later

cp_shared_files += files(
  'arch.c',
  'arm/arch.c',
  'i386/arch.c',
  'paging.c',
  'riscv/arch.c',
)
cp_ss.add(files('cpu-copy.c', 'globals.c', 'tasks.c'))

subdir('virt')
subdir('arm')
subdir('i386')
subdir('riscv')
