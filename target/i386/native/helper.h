/*
 * The TCG helper that play.c's generated code calls
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

DEF_HELPER_FLAGS_2(cp_landmark, TCG_CALL_NO_WG, void, env, i64)
