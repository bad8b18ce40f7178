# SPDX-License-Identifier: GPL-2.0-or-later
"""`make bench`: every figure of docs/benchmarks.md, beside its baseline."""
