# SPDX-License-Identifier: GPL-2.0-or-later

cp_choice_file = files('choice.c')
cp_ss.add(cp_choice_file, files(
  'hold-output.c',
  'recover.c',
))
