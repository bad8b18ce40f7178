# SPDX-License-Identifier: GPL-2.0-or-later

cp_block_files += files(
  'backing-digest.c',
  'backing-proof.c',
  'backing-search.c',
  'description.c',
  'group.c',
  'json-output.c',
)
