# QEMU enters this late: some tests link its block layer or its migration code.
#
# SPDX-License-Identifier: GPL-2.0-or-later

subdir('bench')
subdir('block')
subdir('engine')
subdir('unit')
