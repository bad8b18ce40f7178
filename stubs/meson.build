# SPDX-License-Identifier: GPL-2.0-or-later

stub_ss.add(files('core.c', 'follow.c', 'group.c', 'instructions.c',
                  'native.c', 'port.c', 'recovery.c', 'replay.c', 'sim.c',
                  'travel.c', 'vmgenid-tree.c'))
