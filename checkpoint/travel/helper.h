/*
 * The TCG helper that points.c's generated code calls
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

DEF_HELPER_FLAGS_2(cp_breakpoint, TCG_CALL_NO_WG, void, env, i64)
