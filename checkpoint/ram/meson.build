# SPDX-License-Identifier: GPL-2.0-or-later

cp_ss.add(files(
  'blocks.c',
  'capture.c',
  'copier.c',
  'dirty-log.c',
  'fragments.c',
  'hot-pages.c',
  'lazy.c',
  'load-fresh.c',
  'load-full.c',
  'load-rollback.c',
  'load-shadows.c',
  'load.c',
  'overwrite.c',
  'pager.c',
  'passes.c',
  'regions.c',
  'shared-file.c',
  'staging.c',
  'userfault.c',
  'write-pages.c',
))
