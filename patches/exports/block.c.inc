/*
 * Part of block.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "checkpoint/exports.h"

/* Lookups walk graph_bdrv_states, so there is no index to bring up to date. */
void cp_node_swap_names(BlockDriverState *a, BlockDriverState *b)
{
    g_autofree char *name = g_strdup(a->node_name);

    pstrcpy(a->node_name, sizeof(a->node_name), b->node_name);
    pstrcpy(b->node_name, sizeof(b->node_name), name);
}

/* bdrv_reopen() cannot change the option, and would refuse a stale one. */
void cp_node_set_force_share(BlockDriverState *bs, bool force_share)
{
    bs->force_share = force_share;
    qdict_del(bs->options, BDRV_OPT_FORCE_SHARE);
    qdict_del(bs->explicit_options, BDRV_OPT_FORCE_SHARE);
}
