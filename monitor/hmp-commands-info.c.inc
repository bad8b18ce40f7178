/*
 * Our entries in HMP's table of "info" commands
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

{
    .name       = "cp-position",
    .args_type  = "",
    .params     = "",
    .help       = "show where the VM is in its replay",
    .cmd        = hmp_info_cp_position,
},
{
    .name       = "cp",
    .args_type  = "",
    .params     = "",
    .help       = "show the state of checkpointing",
    .cmd        = hmp_info_cp,
},
{
    .name       = "cp-list",
    .args_type  = "count:l?",
    .params     = "[count]",
    .help       = "list the current store's checkpoints (the newest 1000)",
    .cmd        = hmp_info_cp_list,
},
