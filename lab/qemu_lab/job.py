# SPDX-License-Identifier: GPL-2.0-or-later
"""One attempt at one interval: what it is told, and the files in its folder."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Self

from qemu_lab.files import read_json, write_json
from qemu_lab.intervals import Interval
from qemu_lab.plugins import Plugin
from qemu_lab.rate import Pace

JOB = "job.json"
LOG = "job.log"
NOTICES = "notices.log"  # what a batch system has said of the job
PROGRESS = "progress"  # rewritten now and then, for as long as the job makes progress
OUTCOME = "outcome.json"
RESULTS = "results"  # a folder, which is moved to intervals/FROM if this attempt is the last

Outcome = dict[str, Any]

# A probe only checks that a job could start.  rate.py explains searches and budgets.
Kind = Literal["probe", "replay", "search", "budget", "exec"]


@dataclass(frozen=True)
class Setup:
    """What all jobs of a simulation have in common."""

    store: str
    backing_dir: str | None
    plugins: list[Plugin]
    command: str | None  # another simulator
    qemu_args: list[str]
    cwd: str
    programs: str
    key_file: str | None = None  # its name, never its contents


@dataclass(frozen=True)
class Job:
    setup: Setup
    kind: Kind
    interval: Interval
    warm_ups: list[Interval]
    pace: Pace
    report_s: float | None = None  # seconds between writes of PROGRESS; None for no writes
    retry: bool = False

    def save(self, folder: Path) -> None:
        write_json(folder / JOB, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> Self:
        data = read_json(folder / JOB)
        data["setup"]["plugins"] = [Plugin(**plugin) for plugin in data["setup"]["plugins"]]
        return cls(
            Setup(**data["setup"]),
            data["kind"],
            Interval(**data["interval"]),
            [Interval(**interval) for interval in data["warm_ups"]],
            Pace(**data["pace"]),
            data["report_s"],
            data["retry"],
        )
