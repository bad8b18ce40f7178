# The devices of qemu-system-riscv64.  Only "virt" takes checkpoints.
#
# SPDX-License-Identifier: GPL-2.0-or-later

CONFIG_MICROBLAZE_V=n
CONFIG_MICROCHIP_PFSOC=n
CONFIG_OPENTITAN=n
CONFIG_SHAKTI_C=n
CONFIG_SIFIVE_E=n
CONFIG_SIFIVE_U=n
CONFIG_SPIKE=n
