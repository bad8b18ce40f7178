# SPDX-License-Identifier: GPL-2.0-or-later
"""The guests' architectures, by the names that their emulators have."""

from collections.abc import Sequence

from qemu_lab import options
from qemu_lab.errors import UsageError

X86, ARM, RISCV = ALL = "x86_64", "aarch64", "riscv64"


def choose(name: str | None, args: Sequence[str], how: str = "--arch ") -> str:
    """That of a machine which is to boot.  `how` is what the user writes before a name."""
    if name is None and options.machine(args).get("type", "").startswith("virt"):
        raise UsageError(f"Say which 'virt' machine that is, with {how}{ARM} or {how}{RISCV}")
    if name not in (None, *ALL):
        raise UsageError(f"There is no architecture '{name}'; choose one of {', '.join(ALL)}")
    return name or X86
