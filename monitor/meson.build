# SPDX-License-Identifier: GPL-2.0-or-later

cp_ss.add(files(
  'cmdline.c',
  'console-log.c',
  'hmp-cmds.c',
  'hmp-completion.c',
  'hmp-info.c',
  'list.c',
  'qmp-cmds.c',
  'travel-cmds.c',
  'words.c',
))
