/*
 * QMP and HMP commands for moving through an exact recording
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hmp.h"
#include "checkpoint/travel.h"
#include "monitor/hmp.h"
#include "monitor/monitor.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-checkpoint-travel.h"
#include "qemu/coroutine.h"
#include "qobject/qdict.h"

void coroutine_fn qmp_replay_cp(CpReplayOptions *opts, Error **errp)
{
    cp_travel_begin(opts, errp);
}

void coroutine_fn qmp_seek_cp(CpSeekOptions *opts, Error **errp)
{
    cp_travel_seek(opts, errp);
}

void coroutine_fn qmp_leave_cp_replay(Error **errp)
{
    cp_travel_leave(errp);
}

CpPosition *qmp_query_cp_position(Error **errp)
{
    return cp_travel_position(errp);
}

static void print_position(Monitor *mon, Error **errp)
{
    g_autofree char *line = cp_travel_describe(errp);

    monitor_puts(mon, line ?: "");
}

void hmp_info_cp_position(Monitor *mon, const QDict *qdict)
{
    Error *err = NULL;

    print_position(mon, &err);
    hmp_handle_error(mon, err);
}

/* With neither of the options, it is leave-cp-replay. */
typedef struct Call {
    CpReplayOptions *begin;
    CpSeekOptions *seek;
    Monitor *mon; /* NULL once that is gone */
    bool suspended;
    bool *done; /* for the handler, until it returns */
} Call;

static void coroutine_fn call_entry(void *opaque)
{
    g_autofree Call *call = opaque;
    g_autoptr(CpReplayOptions) begin = call->begin;
    g_autoptr(CpSeekOptions) seek = call->seek;
    Error *err = NULL;

    if (begin) {
        cp_travel_begin(begin, &err);
    } else if (seek) {
        cp_travel_seek(seek, &err);
    } else {
        cp_travel_leave(&err);
    }
    if (call->done) {
        *call->done = true;
    }
    if (err && call->mon) {
        monitor_printf(call->mon, "Error: %s\n", error_get_pretty(err));
        error_free(err);
    } else if (err) {
        warn_report_err(err);
    } else if (call->mon) {
        print_position(call->mon, NULL);
    }
    if (call->suspended) {
        monitor_resume(call->mon);
    }
}

/*
 * human-monitor-command cannot wait, since the vCPUs need the main loop to go
 * round.  It gets only the errors that come before the VM has moved.
 */
static void run(Monitor *mon, Call options)
{
    Call *call = g_memdup2(&options, sizeof(options));
    bool done = false;

    call->mon = mon;
    call->suspended = monitor_suspend(mon) == 0;
    call->done = &done;
    qemu_coroutine_enter(qemu_coroutine_create(call_entry, call));
    if (!done) {
        call->done = NULL;
        call->mon = call->suspended ? mon : NULL;
    }
}

void hmp_replay_cp(Monitor *mon, const QDict *qdict)
{
    CpReplayOptions *opts = g_new0(CpReplayOptions, 1);

    opts->has_last = qdict_haskey(qdict, "last");
    opts->last = qdict_get_try_int(qdict, "last", 0);
    run(mon, (Call) { .begin = opts });
}

void hmp_leave_cp_replay(Monitor *mon, const QDict *qdict)
{
    run(mon, (Call) {});
}

static bool parse_number(const char *digits, uint64_t max, uint64_t *number,
                         Error **errp)
{
    *number = 0;
    if (*digits &&
        !g_ascii_string_to_unsigned(digits, 10, 0, max, number, NULL)) {
        error_setg(errp, "%s is too large", digits);
        return false;
    }
    return true;
}

static CpSeekOptions *parse_position(const char *word, Error **errp)
{
    /* Its groups follow the empty text before the match. */
    g_auto(GStrv) parts = g_regex_split_simple(
        "^(?:([0-9]+)\\+|(.+)\\+)?([0-9]+)\\.?([0-9]*)$", word, G_REGEX_RAW, 0);
    g_autoptr(CpSeekOptions) opts = g_new0(CpSeekOptions, 1);
    uint64_t id, traps;

    if (g_strv_length(parts) < 5) {
        opts->label = g_strdup(word);
        return g_steal_pointer(&opts);
    }
    if (!parse_number(parts[1], INT64_MAX, &id, errp) ||
        !parse_number(parts[3], UINT64_MAX, &opts->instructions, errp) ||
        !parse_number(parts[4], UINT32_MAX, &traps, errp)) {
        return NULL;
    }
    opts->has_id = *parts[1];
    opts->id = id;
    opts->label = *parts[2] ? g_strdup(parts[2]) : NULL;
    opts->traps = traps;
    return g_steal_pointer(&opts);
}

void hmp_seek_cp(Monitor *mon, const QDict *qdict)
{
    g_auto(GStrv) words = NULL;
    CpSeekOptions *opts = NULL;
    Error *err = NULL;
    int count;

    if (g_shell_parse_argv(qdict_get_str(qdict, "position"), &count, &words,
                           NULL) && count == 1) {
        opts = parse_position(words[0], &err);
    } else {
        error_setg(&err, "Give one position, such as 123456, 7+500 or a label");
    }
    if (!hmp_handle_error(mon, err)) {
        run(mon, (Call) { .seek = opts });
    }
}
