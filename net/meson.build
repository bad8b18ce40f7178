# SPDX-License-Identifier: GPL-2.0-or-later

cp_ss.add(files(
  'hold.c',
  'link.c',
  'link-connect.c',
  'link-peer.c',
  'link-state.c',
  'sink.c',
  'timeline.c',
))
