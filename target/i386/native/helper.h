/*
 * The TCG helpers that play.c's generated code calls
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

DEF_HELPER_FLAGS_2(cp_landmark, TCG_CALL_NO_WG, void, env, i64)
DEF_HELPER_5(cp_alarm, noreturn, env, ptr, i64, i64, i32)
