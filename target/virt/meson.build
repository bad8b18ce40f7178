# SPDX-License-Identifier: GPL-2.0-or-later

cp_virt_files = files('clock.c', 'cpu-model.c', 'machine.c', 'no-kvm.c')
