/*
 * Our entry in HMP's table of "info" commands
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
