# SPDX-License-Identifier: GPL-2.0-or-later

cp_ss.add(when: 'TARGET_RISCV64', if_true: cp_virt_files + files(
  'board.c',
  'cpu-state.c',
  'vcpu.c',
))
