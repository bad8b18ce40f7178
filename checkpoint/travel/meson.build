# SPDX-License-Identifier: GPL-2.0-or-later

# It runs under record/replay, and is left out with that.
if not is_variable('cp_have_replay')
  subdir_done()
endif

cp_ss.add(files(
  'gdb.c',
  'jump.c',
  'leg.c',
  'move.c',
  'pages.c',
  'peek.c',
  'points.c',
  'route.c',
  'trail.c',
  'travel.c',
  'waypoints.c',
))
