# SPDX-License-Identifier: GPL-2.0-or-later

cp_ss.add(files(
  'insn.c',
  'opcodes.c',
  'scan.c',
))
