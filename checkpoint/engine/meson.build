# SPDX-License-Identifier: GPL-2.0-or-later

# The tests link these with a fake VM.
cp_engine_files = files(
  'ago.c',
  'background.c',
  'budget.c',
  'capture.c',
  'keep.c',
  'load-request.c',
  'load.c',
  'loop.c',
  'overlap.c',
  'requests.c',
  'room.c',
  'session.c',
  'solo.c',
  'take.c',
  'worker.c',
)
cp_ss.add(cp_engine_files, files(
  'guest-requests.c',
  'pause.c',
  'secret.c',
  'vm.c',
))
