# SPDX-License-Identifier: GPL-2.0-or-later
"""`python -m rig` builds every guest."""

from rig import guests

for name in guests.NEEDS:
    print(guests.built(name), flush=True)
