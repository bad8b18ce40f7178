/*
 * The TCG helpers that fp-traps.c's generated code calls
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

DEF_HELPER_FLAGS_3(cp_sse_begin, TCG_CALL_NO_WG, void, env, i32, i32)
DEF_HELPER_1(cp_sse_end, void, env)
DEF_HELPER_FLAGS_1(cp_x87_wait, TCG_CALL_NO_WG, void, env)
DEF_HELPER_FLAGS_1(cp_x87_mask_all, TCG_CALL_NO_RWG, void, env)
DEF_HELPER_FLAGS_3(cp_probe_store, TCG_CALL_NO_WG, void, env, tl, i32)
