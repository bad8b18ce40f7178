# SPDX-License-Identifier: GPL-2.0-or-later

cp_ss.add(files(
  'follow.c',
  'insn.c',
  'opcodes.c',
  'scan.c',
  'shortcuts.c',
  'sweep.c',
))
