/*
 * The TCG helpers of translate.c.inc.  They return how many turns they did.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

DEF_HELPER_FLAGS_5(cp_rep_movs, TCG_CALL_NO_WG, tl, env, tl, tl, tl, i32)
DEF_HELPER_FLAGS_5(cp_rep_stos, TCG_CALL_NO_WG, tl, env, tl, tl, tl, i32)
