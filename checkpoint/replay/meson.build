# SPDX-License-Identifier: GPL-2.0-or-later

cp_have_replay = true
cp_ss.add(files(
  'bookmark.c',
  'chardev.c',
  'log.c',
  'net.c',
  'refusals.c',
  'tlb.c',
  'turns.c',
  'vcpu.c',
  'verify.c',
))
