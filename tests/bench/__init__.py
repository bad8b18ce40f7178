# SPDX-License-Identifier: GPL-2.0-or-later
"""`make bench`: the reference guest under KVM, beside QEMU's stock snapshots."""
