# SPDX-License-Identifier: GPL-2.0-or-later
"""A progress bar on a terminal's stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Intervals done, intervals known, and whether more are to come
Show = Callable[[int, int, bool], None]


@contextmanager
def progress_bar() -> Iterator[Show]:
    if not sys.stderr.isatty():
        yield lambda done, total, growing: None
        return

    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=Console(stderr=True),
        # An interval may take hours, so estimate the speed over the whole run.
        speed_estimate_period=float("inf"),
        # This would start a thread, which is unsafe with programs.start()'s preexec_fn.
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task: progress.TaskID | None = None

        def show(done: int, total: int, growing: bool) -> None:
            nonlocal task
            title = "Recording and simulating" if growing else "Simulating"
            # Intervals that an earlier qemu-lab finished must not count towards the speed.
            task = bar.add_task(title, completed=done) if task is None else task
            bar.update(task, description=title, completed=done, total=total, refresh=True)

        yield show
