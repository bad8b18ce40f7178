# SPDX-License-Identifier: GPL-2.0-or-later

# It is a way to record exactly, and is left out with that.
if not is_variable('cp_have_replay')
  subdir_done()
endif

cp_ss.add(when: 'TARGET_X86_64', if_true: files(
  'code.c',
  'follow.c',
  'fp-traps.c',
  'insn.c',
  'landmark.c',
  'loop.c',
  'mirror.c',
  'opcodes.c',
  'paging.c',
  'play.c',
  'policy.c',
  'probe.c',
  'ram.c',
  'record.c',
  'sandbox.c',
  'scan.c',
  'shortcuts.c',
  'state.c',
  'stretch.c',
  'window.c',
  'written.c',
))
