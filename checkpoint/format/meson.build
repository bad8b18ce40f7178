# SPDX-License-Identifier: GPL-2.0-or-later

cp_shared_files += files(
  'backing.c',
  'description.c',
  'digest.c',
  'group.c',
)
