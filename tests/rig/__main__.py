# SPDX-License-Identifier: GPL-2.0-or-later
"""`python -m rig` builds every guest."""

from rig import guests

for name, arch in guests.EVERY:
    print(guests.built(name, arch), flush=True)
