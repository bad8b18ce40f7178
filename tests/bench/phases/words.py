# SPDX-License-Identifier: GPL-2.0-or-later
"""Counting, sorting, matching and encoding words in turns, with sleeps between them."""

import json
import re
import sys
import time
import zlib

with open(sys.argv[1], encoding="latin-1") as file:
    text = file.read()
for part in text[: len(text) // 2], text[len(text) // 2 :]:
    counts: dict[tuple[str, str], int] = {}
    words = part.split()
    for at in range(1, len(words)):
        pair = words[at - 1], words[at]
        counts[pair] = counts.get(pair, 0) + 1
    time.sleep(0.2)
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    time.sleep(0.2)
    doubled = len(re.findall(r"\b(\w)\w*\s+\1", part))
    time.sleep(0.2)
    print(doubled, zlib.crc32(json.dumps(json.loads(json.dumps(ranked))).encode()))
