# SPDX-License-Identifier: GPL-2.0-or-later
"""Guests, and the means to drive them, for the tests, the demo and the benchmarks."""
