/*
 * The TCG helper that goal.c's generated code calls
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

DEF_HELPER_FLAGS_3(cp_goal, TCG_CALL_NO_WG, void, env, i32, i32)
