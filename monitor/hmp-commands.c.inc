/*
 * Our entries in HMP's command table
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

{
    .name       = "start-cp",
    .args_type  = "words:S?",
    .params     = "[store] [interval=ms] [count=n] [max-pause=ms] [keep=n]"
                  " [keep-within=time] [keep-minutely=n] [keep-hourly=n]"
                  " [keep-daily=n]"
                  " [compare-bytes=off] [recover] [hold-output]"
                  " [member=name] [key-secret=id] [encrypt=off] [native]",
    .help       = "checkpoint the VM into the folder 'store' or into memory,"
                  " now and then every 2000 ms\n\t\t\t"
                  "interval: time between checkpoints; 0 for take-cp only"
                  "\n\t\t\t"
                  "count: end after this many\n\t\t\t"
                  "max-pause: the longest pause (default 2 to 50)\n\t\t\t"
                  "keep: drop all but the newest n and the labelled ones"
                  "\n\t\t\t"
                  "keep-within: keep all that near the newest, as in 90s or 2h"
                  "\n\t\t\t"
                  "keep-minutely, -hourly, -daily: keep one for each of n"
                  "\n\t\t\t"
                  "compare-bytes=off: trust hashes to find equal blocks"
                  "\n\t\t\t"
                  "recover: roll back when the guest crashes or hangs\n\t\t\t"
                  "hold-output: hold packets until no recovery can undo them"
                  "\n\t\t\t"
                  "member: take checkpoints only as that VM of a group"
                  "\n\t\t\t"
                  "key-secret: encrypt with it (default: a drive's)\n\t\t\t"
                  "encrypt=off: a plain store even for an encrypted drive"
                  "\n\t\t\t"
                  "native: in an exact recording, run user code under KVM",
    .cmd        = hmp_start_cp,
    .command_completion = start_cp_completion,
},
{
    .name       = "take-cp",
    .args_type  = "words:S?",
    .params     = "[label]",
    .help       = "take one checkpoint now",
    .cmd        = hmp_take_cp,
    .command_completion = take_cp_completion,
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
    .params     = "[store] [id|label|ago=time] [backing-dir=folder]"
                  " [lazy=on|off] [share-ram=on|off] [member=name]"
                  " [disks=image|overlay|scratch] [key-secret=id]",
    .help       = "load a checkpoint (default: the current store's newest)"
                  "\n\t\t\t"
                  "ago: the newest ancestor that is so old, as in 30s or 2m"
                  "\n\t\t\t"
                  "backing-dir: where its backing images are now"
                  "\n\t\t\t"
                  "lazy: let a new VM start before its RAM is read (on)"
                  "\n\t\t\t"
                  "share-ram: share unwritten pages with other clones (off)"
                  "\n\t\t\t"
                  "member: which VM of a group's checkpoint\n\t\t\t"
                  "disks: write to the images, to kept overlays, or nowhere"
                  "\n\t\t\t"
                  "key-secret: the passphrase of an encrypted store",
    .cmd        = hmp_load_cp,
    .command_completion = load_cp_completion,
},
{
    .name       = "set-cp",
    .args_type  = "words:S?",
    .params     = "interval=ms",
    .help       = "change the time between checkpoints",
    .cmd        = hmp_set_cp,
},
{
    .name       = "set-cp-link",
    .args_type  = "words:S?",
    .params     = "id [delay-us=n] [bandwidth=bits] [loss-ppm=n] [down=on|off]",
    .help       = "change what a link of a checkpointed group does to the"
                  " frames for this VM",
    .cmd        = hmp_set_cp_link,
},
{
    .name       = "log-cp-console",
    .args_type  = "file:F",
    .params     = "file",
    .help       = "append the first serial port's output to a file as well",
    .cmd        = hmp_log_cp_console,
},
{
    .name       = "run-to-cp",
    .args_type  = "words:S?",
    .params     = "id [max-instructions=n] [max-ns=n mips=n] [patient=on]"
                  " [warm-up=on] [rep-once=on] [hidden=on]"
                  " [report=restart|split] [privilege=user|kernel]"
                  " [marked=on] [stop-after=n]",
    .help       = "run a loaded VM until it reaches a later checkpoint;"
                  " see 'info cp'\n\t\t\t"
                  "max-instructions, max-ns: give up after that much\n\t\t\t"
                  "mips: the rate at which instructions count as time\n\t\t\t"
                  "patient: only once the guest has taken input\n\t\t\t"
                  "warm-up: plugins leave this run out of their results"
                  "\n\t\t\t"
                  "rep-once: max-instructions counts a REP as one\n\t\t\t"
                  "hidden: no plugin sees this run\n\t\t\t"
                  "report: plugins write their results at its end\n\t\t\t"
                  "privilege, marked: select only these instructions\n\t\t\t"
                  "stop-after: wait partway, once that many are selected",
    .cmd        = hmp_run_to_cp,
},
{
    .name       = "replay-cp",
    .args_type  = "last:l?",
    .params     = "[last]",
    .help       = "move only through the exact recording that leads from the"
                  " loaded checkpoint to the last",
    .cmd        = hmp_replay_cp,
},
{
    .name       = "seek-cp",
    .args_type  = "position:S",
    .params     = "[checkpoint+]instructions[.traps] | label",
    .help       = "go to a position in the replay; see 'info cp-position'",
    .cmd        = hmp_seek_cp,
    .command_completion = seek_cp_completion,
},
{
    .name       = "leave-cp-replay",
    .args_type  = "",
    .params     = "",
    .help       = "leave the recording here, and run on live",
    .cmd        = hmp_leave_cp_replay,
},
{
    .name       = "cancel-run-to-cp",
    .args_type  = "",
    .params     = "",
    .help       = "end a run-to-cp, and pause the VM",
    .cmd        = hmp_cancel_run_to_cp,
},
