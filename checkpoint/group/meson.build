# SPDX-License-Identifier: GPL-2.0-or-later

cp_ss.add(files(
  'clocks.c',
  'cold-start.c',
  'late-wake.c',
  'link-connect.c',
  'link-loss.c',
  'link-pcap.c',
  'link-peer.c',
  'link-settings.c',
  'link-state.c',
  'link.c',
  'member.c',
  'timeline.c',
))
