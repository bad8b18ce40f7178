/*
 * Our entries in HMP's command table
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

{
    .name       = "start-cp",
    .args_type  = "words:S?",
    .params     = "store [interval=ms] [count=n] [max-pause=ms] [keep=n]"
                  " [compare-bytes=on]",
    .help       = "checkpoint the VM into the folder 'store', now and then"
                  " every 2000 ms\n\t\t\t"
                  "interval: time between checkpoints; 0 for take-cp only"
                  "\n\t\t\t"
                  "count: end after this many\n\t\t\t"
                  "max-pause: the pause to aim for (default 2)\n\t\t\t"
                  "keep: drop all but the newest n and the labelled ones"
                  "\n\t\t\t"
                  "compare-bytes: do not trust hashes to find equal blocks",
    .cmd        = hmp_start_cp,
    .command_completion = start_cp_completion,
},
{
    .name       = "take-cp",
    .args_type  = "words:S?",
    .params     = "[label]",
    .help       = "take one checkpoint now",
    .cmd        = hmp_take_cp,
},
{
    .name       = "stop-cp",
    .args_type  = "",
    .params     = "",
    .help       = "take a closing checkpoint and stop checkpointing",
    .cmd        = hmp_stop_cp,
},
{
    .name       = "load-cp",
    .args_type  = "words:S?",
    .params     = "[store] [id|label] [backing-dir=folder] [lazy=on|off]",
    .help       = "load a checkpoint (default: the current store's newest)"
                  "\n\t\t\t"
                  "backing-dir: where its backing images are now"
                  "\n\t\t\t"
                  "lazy: let a new VM start before its RAM is read (on)",
    .cmd        = hmp_load_cp,
    .command_completion = load_cp_completion,
},
