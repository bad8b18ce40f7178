# SPDX-License-Identifier: GPL-2.0-or-later

cp_ss.add(files(
  'capture.c',
  'guest-requests.c',
  'keep.c',
  'load-request.c',
  'load.c',
  'loop.c',
  'pause.c',
  'requests.c',
  'room.c',
  'secret.c',
  'session.c',
  'take.c',
  'vm.c',
  'worker.c',
))
