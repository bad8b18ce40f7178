# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-lab measure: recording a program of the host's in a guest of ours."""
