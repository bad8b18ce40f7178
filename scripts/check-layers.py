# SPDX-License-Identifier: GPL-2.0-or-later
"""Check that the C files named on the command line keep to the layers of docs/architecture.md."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A folder may include its own headers, and those of the rows above it here.
LAYERS = """
    include/checkpoint guest plugins util checkpoint/store/fs
    checkpoint/store
    checkpoint/format checkpoint/store/follow
    checkpoint/engine
    accel
    accel/kvm target
    target/virt
    block checkpoint/ram migration
    checkpoint/listing hw
    checkpoint/group checkpoint/recovery checkpoint/replay
    checkpoint/sim checkpoint/travel
    hw/port
    checkpoint monitor patches/exports stubs target/arm target/i386 target/riscv tools
    target/i386/native
"""
RANK = {name: rank for rank, row in enumerate(LAYERS.split("\n")) for name in row.split()}

# Each of these may stand only in files whose paths match.
CONFINED = {
    r"timers_state\.": r"accel/timers\.c",
    r"ram_list\.\w|RAMBLOCK_FOREACH": r"checkpoint/ram/(blocks|dirty-log)\.c",
    r"KVMSlot \*": r"accel/kvm/slots\.c|.*exports",
    r'X86CPU|CPUX86State|"hw/i386/': r"target/i386/|patches/exports/",
    r'ARMCPU|CPUARMState|"hw/arm/': r"target/arm/",
    r'RISCVCPU|CPURISCVState|"hw/riscv/': r"target/riscv/",
    r"TARGET_(I386|X86_64|ARM|AARCH64|RISCV)": r"target/",
    r"(?i)(?<![a-z])(group|member|recover|ports?\b|replay|sim\b|sim_|simulat|x86|i386)": (
        r"(?!checkpoint/engine/)"
    ),
}


def folder_of(header: str) -> str | None:
    """The folder of ours that an #include leads into; None for QEMU's headers."""
    if not header.startswith(("cp/", "checkpoint/")):
        return None
    feature = f"checkpoint/{Path(header).stem}"
    if header.startswith("checkpoint/"):
        return feature if feature in RANK else "include/checkpoint"
    return str(Path(header).parent.relative_to("cp"))


def problems(path: Path) -> Iterator[str]:
    own = folder_of(str(path.relative_to("include"))) if path.parts[0] == "include" else None
    own = own or str(path.parent)
    text = path.read_text()
    if own not in RANK:
        yield "its folder is in no layer"
        return
    for header in re.findall(r'^#include "(.*)"', text, re.MULTILINE):
        other = folder_of(header)
        if ".." in header:
            yield f'write "{header}" from the top, as "cp/..."'
        elif other and other != own and RANK.get(other, len(RANK)) >= RANK[own]:
            yield f"{own}/ must not include {header}"
    for pattern, allowed in CONFINED.items():
        if (found := re.search(pattern, text)) and not re.match(allowed, str(path)):
            yield f"it must not name '{found[0]}'"


if __name__ == "__main__":
    sys.exit("\n".join(f"{f}: {why}" for f in sys.argv[1:] for why in problems(Path(f))) or None)
