# SPDX-License-Identifier: GPL-2.0-or-later

cp_shared_files += files(
  'guest-state.c',
  'json.c',
  'listing.c',
  'table.c',
)
