# SPDX-License-Identifier: GPL-2.0-or-later
"""Progress on stderr: a bar on a terminal, and elsewhere a line now and then."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# What is being done; and if that can be counted, how much of it is done and known
Show = Callable[[str, tuple[int, int] | None], None]

_FIRST_LINE_SECONDS, _LONGEST_SILENCE_SECONDS = 5, 60
_REFRESH_SECONDS = 0.1
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def say(line: str) -> None:
    """Above the bar, if there is one."""
    print(line, file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """A guest's text must not control the terminal."""
    return "".join(char if char.isprintable() else "?" for char in text)


def without_escapes(text: str) -> str:
    """Without the codes that colour text or move the cursor."""
    return _ESCAPE.sub("", text)


def lines() -> Show:
    began = time.monotonic()
    due = float(_FIRST_LINE_SECONDS)

    def show(text: str, count: tuple[int, int] | None) -> None:
        nonlocal due
        if (elapsed := time.monotonic() - began) >= due:
            due = elapsed + min(elapsed, _LONGEST_SILENCE_SECONDS)
            done = f"{count[0]}/{count[1]} " if count else ""
            say(f"[{elapsed:.0f} s] {done}{text}")

    return show


@contextmanager
def shown(own_terminal: bool, counting: bool = True) -> Iterator[Show]:
    """A bar needs a terminal to which nothing else writes."""
    if not (own_terminal and sys.stderr.isatty()):
        yield lines()
        return

    from rich import progress
    from rich.console import Console
    from rich.table import Column

    text = Column(overflow="fold", ratio=1)
    with progress.Progress(
        *[progress.BarColumn(16), progress.TextColumn("{task.fields[count]}")] * counting,
        progress.TimeElapsedColumn(),
        *[progress.TimeRemainingColumn(), progress.TextColumn("left")] * counting,
        progress.TextColumn("{task.description}", markup=False, table_column=text),
        console=Console(stderr=True, markup=False, highlight=False, emoji=False),
        # An interval may take hours, so estimate the speed over the whole run.
        speed_estimate_period=float("inf"),
        # show() does that, so the bar needs no thread.
        auto_refresh=False,
        redirect_stdout=False,
        expand=True,
    ) as bar:
        task: progress.TaskID | None = None
        refreshed = 0.0

        def show(text: str, count: tuple[int, int] | None) -> None:
            nonlocal task, refreshed
            done, total = count or (0, None)
            figures = f"{done}/{total}" if count else ""
            # Intervals that an earlier qemu-lab finished must not count towards the speed.
            if task is None:
                task = bar.add_task(text, total=total, completed=done, count=figures)
            bar.update(task, description=text, completed=done, total=total, count=figures)
            if time.monotonic() - refreshed >= _REFRESH_SECONDS:
                refreshed = time.monotonic()
                bar.refresh()

        yield show
