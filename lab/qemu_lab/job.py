# SPDX-License-Identifier: GPL-2.0-or-later
"""One attempt at one task: what it is told, and the files in its folder."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from qemu_lab.files import read_json, write_json
from qemu_lab.plugins import OURS, Plugin
from qemu_lab.rate import Pace
from qemu_lab.selection import Selection
from qemu_lab.task import Interval, Route, Step

JOB = "job.json"
LOG = "job.log"
NOTICES = "notices.log"  # what a batch system has said of the job
PROGRESS = "progress"  # rewritten now and then, for as long as the job makes progress
OUTCOME = "outcome.json"
# A folder, which is moved to intervals/ if this attempt is the last; or one with such a folder for
# each slice, by its index
RESULTS = "results"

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
    key_file: str | None  # its name, never its contents
    selection: Selection

    @property
    def reports(self) -> bool:
        """Can QEMU give results and go on?  Other people's plugins, and whatever the user's
        arguments add, write only as it exits."""
        ours = all(plugin.name in OURS for plugin in self.plugins)
        return ours and not self.qemu_args and not self.command


@dataclass(frozen=True)
class Job:
    setup: Setup
    kind: Kind
    route: Route
    pace: Pace
    report_s: float | None = None  # seconds between writes of PROGRESS; None for no writes
    retry: bool = False
    common: int | None = None  # the checkpoint whose RAM the jobs share

    def save(self, folder: Path) -> None:
        write_json(folder / JOB, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "Job":
        data = read_json(folder / JOB)
        data["setup"]["plugins"] = [Plugin(**plugin) for plugin in data["setup"]["plugins"]]
        data["setup"]["selection"] = Selection(**data["setup"]["selection"])
        route = data["route"]
        return cls(
            Setup(**data["setup"]),
            data["kind"],
            Route(
                [Interval(**interval) for interval in route["warm_ups"]],
                Interval(**route["interval"]),
                [Step(**step) for step in route["steps"]],
                route["from_origin"],
            ),
            Pace(**data["pace"]),
            data["report_s"],
            data["retry"],
            data["common"],
        )
