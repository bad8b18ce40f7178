# SPDX-License-Identifier: GPL-2.0-or-later
"""interpreter.py THOUSANDS: that many turns of a loop of calls, numbers, strings and a dict."""

import sys


def step(value: int) -> int:
    return (value * 1103515245 + 12345) % 2**31


def main() -> None:
    turns = int(sys.argv[1]) * 1000
    counts: dict[str, int] = {}
    value = 1
    for _ in range(turns):
        value = step(value)
        key = str(value % 5003)
        counts[key] = counts.get(key, 0) + 1
    assert sum(counts.values()) == turns
    print(value, sum(int(key) * count for key, count in counts.items()))


main()
