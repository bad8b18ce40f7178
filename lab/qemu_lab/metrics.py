# SPDX-License-Identifier: GPL-2.0-or-later
"""Reading the numbers that plugins and other simulators have written for an interval."""

import math
from pathlib import Path
from typing import Any

from qemu_lab.counts import SPACES
from qemu_lab.errors import LabError
from qemu_lab.files import read_json
from qemu_lab.job import Outcome

_ENDS = ("exact", "matched", "bounded")


def _join(objects: dict[str, Any], with_end: bool = False) -> dict[str, Any]:
    """`objects` are by the name of their file."""
    metrics = {}
    files: dict[str, str] = {}  # by the metric's name
    for file, values in objects.items():
        if not isinstance(values, dict):
            raise LabError(f"'{file}' must hold a JSON object")
        for name, value in values.items():
            if files.setdefault(name, file) != file:
                raise LabError(
                    f"'{name}' is in both '{files[name]}' and '{file}'; rename it in one"
                )
            is_end = with_end and name == "end" and value in _ENDS
            if not is_end and (type(value) not in (int, float) or not math.isfinite(value)):
                raise LabError(f"'{name}' in '{file}' must be a number, not {value!r}")
            metrics[name] = value
    return metrics


def _read(folder: Path, pattern: str) -> dict[str, Any]:
    return {path.name: read_json(path) for path in sorted(folder.glob(pattern))}


def _of_vcpu(arrays: dict[str, Any], index: int) -> dict[str, Any]:
    for file, array in arrays.items():
        if not isinstance(array, list) or not all(isinstance(item, dict) for item in array):
            raise LabError(f"'{file}' must hold a JSON array, with an object for each vCPU")
    return _join({file: array[index] for file, array in arrays.items() if index < len(array)})


def _of_spaces(spaces: list[dict[str, Any]], objects: dict[str, Any]) -> list[dict[str, Any]]:
    for file, by_id in objects.items():
        if not isinstance(by_id, dict):
            raise LabError(f"'{file}' must hold a JSON object, with one for each address space")
    by_id = {space["id"]: space for space in spaces}
    # An instruction that faults has touched the caches, but may be the only one in its space.
    for id in {id for values in objects.values() for id in values} - by_id.keys():
        by_id[id] = {"id": id, "name": None, "instructions": 0}
    return [
        {**space, "metrics": _join({f: all[id] for f, all in objects.items() if id in all})}
        for id, space in sorted(by_id.items())
    ]


def add(outcome: Outcome, folder: Path, simulator: bool = False) -> Outcome:
    """Another `simulator` may also say how far it got."""
    metrics = _join(_read(folder, "*metrics.json"), with_end=simulator)
    if simulator:
        end = metrics.pop("end") if metrics.get("end") in _ENDS else outcome["end"]
        instructions = int(metrics.pop("instructions", outcome["instructions"]))
        return {**outcome, "end": end, "instructions": instructions, "metrics": metrics}
    arrays = _read(folder, "*vcpus.json")
    vcpus = [{**vcpu, "metrics": _of_vcpu(arrays, vcpu["index"])} for vcpu in outcome["vcpus"]]
    spaces = _of_spaces(outcome[SPACES], _read(folder, "*spaces.json"))
    return {**outcome, "metrics": metrics, "vcpus": vcpus, SPACES: spaces}
