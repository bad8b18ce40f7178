# SPDX-License-Identifier: GPL-2.0-or-later
"""Errors that are shown as one line, and the exit status of each."""

import re

_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"""(://[^\s?]*)\?[^\s'"]*""")


def without_passwords(text: str) -> str:
    """Strips each URL in `text` of its user and password, and of its query, which may be secret."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


class LabError(Exception):
    status = 1


class UsageError(LabError):
    status = 2
