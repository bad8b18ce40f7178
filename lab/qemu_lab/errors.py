# SPDX-License-Identifier: GPL-2.0-or-later
"""Errors that are shown as one line, and the exit status of each."""


class LabError(Exception):
    status = 1


class UsageError(LabError):
    status = 2
