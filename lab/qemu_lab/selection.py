# SPDX-License-Identifier: GPL-2.0-or-later
"""Which instructions count: --only."""

from dataclasses import dataclass, field

from qemu_lab.errors import UsageError

WORDS = ("user", "kernel", "program", "all")

# The labels that the guest of qemu-lab measure gives.  It takes the last only if the program has
# left processes running, once it has ended them.
STARTED, EXITED, CLEARED = "program-start", "program-exit", "background-ended"


@dataclass(frozen=True)
class Selection:
    privilege: str | None = None
    program: bool = False
    without: list[dict[str, object]] = field(default_factory=list)  # as run-to-cp takes it

    @classmethod
    def parse(cls, texts: list[str], program: bool = False) -> "Selection":
        """With `program`, that is implied unless the words have "all"."""
        words = {word.strip() for text in texts for word in text.split(",")}
        if strange := words - set(WORDS):
            raise UsageError(f"--only takes {', '.join(WORDS)}, and not '{min(strange)}'")
        for pair in {"user", "kernel"}, {"program", "all"}:
            if pair <= words:
                raise UsageError(f"--only takes {' or '.join(sorted(pair))}, not both")
        privilege = min(words & {"user", "kernel"}, default=None)
        return cls(privilege, "program" in words or (program and "all" not in words))

    @property
    def text(self) -> str | None:
        """As --only takes it."""
        return ",".join(filter(None, ["program" * self.program, self.privilege])) or None

    @property
    def arguments(self) -> dict[str, object]:
        """For run-to-cp."""
        return {"privilege": self.privilege, "marked": self.program, "without": self.without}
