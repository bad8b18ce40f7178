# SPDX-License-Identifier: GPL-2.0-or-later

# It runs under record/replay, and is left out with that.
if not is_variable('cp_have_replay')
  subdir_done()
endif

cp_ss.add(files(
  'accesses.c',
  'goal.c',
  'match.c',
  'plugins.c',
  'process.c',
  'run-to.c',
  'select.c',
  'without.c',
))
