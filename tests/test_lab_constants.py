# SPDX-License-Identifier: GPL-2.0-or-later
"""The facts that qemu-lab has to repeat from the C sources are the same in both."""

import re

import pytest

from qemu_lab.machine import ALLOWED_OPTIONS
from qemu_lab.worker import LATE_TICK_NS
from rig.paths import BUILD, ROOT

# Properties that the C code takes from an array of names, which is found by one of its items.
IN_ARRAY = {"backend": "x-use-canonical-path-for-ramblock-id"}


def find_in_c(pattern):
    """The first group of the only match in our C files."""
    folders = [path for path in ROOT.glob("[!.]*") if path.is_dir() and path != BUILD]
    texts = [path.read_text() for folder in folders for path in folder.rglob("*.c")]
    found = [match[1] for text in texts for match in re.finditer(pattern, text, re.M | re.S)]
    assert len(found) == 1, f"{len(found)} places in the C files match {pattern}"
    return found[0]


def test_a_search_allows_for_the_same_late_tick_as_run_to_cp():
    ms = find_in_c(r"^#define LATE_TICK_NS +\((\d+) \* SCALE_MS\)")
    assert int(ms) * 10**6 == LATE_TICK_NS


@pytest.mark.parametrize("kind", ALLOWED_OPTIONS)
def test_the_allowed_keys_are_those_that_qemu_writes(kind):
    # From the call that begins the component to the next such call, or to the function's end.
    code = find_in_c(rf", CP_COMPONENT_KIND_{kind.upper()}\);(.*?)(?=CP_COMPONENT_KIND_|^}})")
    if "board.setting" in code:
        code += find_in_c(r"^ +\.setting = (.*?),$")
    written = set(re.findall(r'"([\w-]+)=', code))
    if kind in IN_ARRAY:
        array = find_in_c(rf'{{([^{{}};]*"{IN_ARRAY[kind]}"[^{{}};]*)}}')
        written |= set(re.findall(r'"([\w-]+)"', array))
    for board in ROOT.glob("target/*/board.c") if kind == "machine" else ():
        for array in re.findall(r"(?:properties|fixed)\[\] = {(.*?)}", board.read_text(), re.S):
            written |= set(re.findall(r'"([\w-]+)"', array))
    _, keys = ALLOWED_OPTIONS[kind]
    assert set(keys.split("|")) == written
