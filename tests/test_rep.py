# SPDX-License-Identifier: GPL-2.0-or-later
"""Under icount each turn of a `rep` is an instruction, however many are done in one step."""

import random
import re

import pytest

from rig import lab
from rig.oracle import load_args, start, take
from rig.vm import VM
from rig.wait import wait_until

AREA, SIZE = 0x200000, 0x8000
GO = 0x300000
SUFFIXES = {1: "b", 2: "w", 4: "l"}
RESUME_FLAG = 1 << 16
SET_UP = 5  # instructions before each `rep`


def random_strings():
    """Long and short, aligned or not, with overlaps on both sides, and some backwards."""
    dice = random.Random(1)
    for _ in range(150):
        source = dice.randrange(0x3000, 0x5000)
        yield {
            "kind": dice.choice(["movs", "movs", "stos"]),
            "width": dice.choice(list(SUFFIXES)),
            "step": dice.choice([1, 1, 1, -1]),
            "source": source,
            "target": source + dice.choice([dice.randrange(-9, 10), dice.randrange(-4096, 4096)]),
            "count": dice.choice([dice.randrange(6), dice.randrange(2000)]),
            "value": dice.choice([0x01010101 * dice.randrange(256), dice.getrandbits(32)]),
        }


STRINGS = list(random_strings())
NOISE = random.Random(2).randbytes(SIZE)
TOTAL = sum(SET_UP + string["count"] + 1 for string in STRINGS)


def assembly(kind, width, step, source, target, count, value):
    return (
        f"mov ${AREA + source}, %esi; mov ${AREA + target}, %edi; mov ${count}, %ecx; "
        f"mov ${value}, %eax; {'cld' if step > 0 else 'std'}; rep {kind}{SUFFIXES[width]}\n"
    )


def model(budget):
    """The area after that many instructions; and ECX and EDI, if that is within a `rep`."""
    area = bytearray(NOISE)
    for string in STRINGS:
        kind, width, step, source, target, count, value = string.values()
        turns = max(0, min(count, budget - SET_UP))
        for _ in range(turns):
            data = area[source : source + width] if kind == "movs" else value.to_bytes(4, "little")
            area[target : target + width] = data[:width]
            source += step * width
            target += step * width
        budget -= SET_UP + count + 1
        if budget < 0:
            return area, (count - turns, AREA + target) if turns else None
    return area, None


@pytest.fixture(scope="module")
def waiting(tmp_path_factory):
    """A guest that is three instructions before the strings, and a goal that it cannot reach."""
    folder = tmp_path_factory.mktemp("strings")
    (folder / "noise").write_bytes(NOISE)
    code = f"""
        mov $noise, %esi; mov ${AREA}, %edi; mov ${SIZE}, %ecx; rep movsb
        mov $1f, %ebx; mov $2f, %edx; mov %ebx, {GO}; mov %edx, {GO + 4}
    1:  jmp *{GO}
    2:  nop; nop
        {"".join(assembly(**string) for string in STRINGS)}
    3:  jmp 3b
    noise: .incbin "noise"
    """
    guest = lab.assembled(folder, code)
    with VM(guest) as vm:
        wait_until(lambda: any(vm.read_memory(GO + 4, 4)), "the guest to run")
        vm.qmp("stop")
        vm.write_memory(GO, vm.read_memory(GO + 4, 4))
        start(vm, folder / "run.cp")
        vm.write_memory(GO + 8, b"x")
        take(vm)
        vm.kill()
    return [*guest, "-icount", "shift=0,rr=record", "-S", *load_args(folder / "run.cp", 0)]


def test_a_budget_ends_at_the_very_turn(waiting):
    with VM(waiting) as vm:
        within = 0
        for budget in [*random.Random(3).sample(range(TOTAL), 25), TOTAL]:
            vm.qmp("load-cp", id=0)
            vm.qmp("run-to-cp", id=1, max_instructions=3 + budget)
            assert vm.wait_event("CP_REACHED")["data"]["instructions"] == 3 + budget
            area, position = model(budget)
            assert vm.read_memory(AREA, SIZE) == area
            found = re.findall(r"(E\w\w)=(\w{8})", vm.hmp("info registers"))
            registers = {name: int(value, 16) for name, value in found}
            assert bool(registers["EFL"] & RESUME_FLAG) == bool(position)
            if position:
                assert (registers["ECX"], registers["EDI"]) == position
                within += 1
        assert within > 20


def test_a_string_that_overwrites_itself_stops_there(tmp_path):
    code = f"""
        mov $1f - 100, %edi; mov $1000, %ecx; mov $0x90, %al; jmp 1f
        .skip 200
    1:  rep stosb  /* It becomes a nop and a single stosb. */
        mov %ecx, {GO}; hlt
    """
    with VM([*lab.assembled(tmp_path, code), "-icount", "shift=0"]) as vm:
        wait_until(lambda: any(vm.read_memory(GO, 4)), "the guest to finish")
        assert int.from_bytes(vm.read_memory(GO, 4), "little") == 1000 - 101
