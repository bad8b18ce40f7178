# SPDX-License-Identifier: GPL-2.0-or-later

cp_ss.add(files(
  'goal.c',
  'leg.c',
  'match.c',
  'plugins.c',
  'verify.c',
))
