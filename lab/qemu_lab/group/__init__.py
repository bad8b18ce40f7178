# SPDX-License-Identifier: GPL-2.0-or-later
"""Networks of VMs that are checkpointed as one."""
