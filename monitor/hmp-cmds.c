/*
 * HMP commands
 *
 * They take the QMP arguments as words: key=value, or a bare value where its
 * place or its look says which key is meant.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/group.h"
#include "checkpoint/hmp.h"
#include "checkpoint/sim.h"
#include "cp/checkpoint/engine/engine.h"
#include "monitor/hmp.h"
#include "monitor/monitor.h"
#include "qapi/dealloc-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-visit-checkpoint.h"
#include "qapi/qobject-input-visitor.h"
#include "qobject/qdict.h"
#include "words.h"

typedef struct Command {
    CpServeFunc *serve;
    /* The QAPI visitor of its options; NULL if it has none. */
    void (*visit)(Visitor *v, void **options, Error **errp);
    const char *done; /* printed before "checkpoint N" on success, or NULL */
    const char *const *keys;
    /* Optional: the key for a bare @word, or NULL.  The default is keys[0]. */
    const char *(*bare)(const QDict *args, const char *word, bool last);
    const char *const *flags; /* keys that mean key=on by themselves */
    bool (*check_bare)(const char *word, Error **errp); /* optional */
} Command;

typedef struct Call {
    CpRequest req; /* its opaque is the monitor */
    const Command *command;
} Call;

#define DEFINE_VISIT(type) \
    static void visit_##type(Visitor *v, void **options, Error **errp) \
    { \
        visit_type_##type(v, NULL, (type **)options, errp); \
    }

DEFINE_VISIT(CpStartOptions)
DEFINE_VISIT(CpTakeOptions)
DEFINE_VISIT(CpLoadOptions)
DEFINE_VISIT(CpSetOptions)
DEFINE_VISIT(CpRunOptions)

static const char *load_bare(const QDict *args, const char *word, bool last)
{
    bool is_id = *word && !word[strspn(word, "0123456789")];
    bool chosen = qdict_haskey(args, "id") || qdict_haskey(args, "label");
    g_autoptr(CpStatus) status = cp_status();
    bool has_store = status->store || status->in_memory;

    if (!qdict_haskey(args, "store") &&
        (!last || chosen ||
         (!is_id && (!has_store || cp_word_is_store(word))))) {
        return "store";
    }
    if (chosen) {
        return NULL;
    }
    return is_id ? "id" : "label";
}

static const Command start_command = {
    .serve = cp_serve_start,
    .visit = visit_CpStartOptions,
    .keys = cp_start_keys,
    .flags = cp_start_flags,
    .check_bare = cp_check_store_word,
};

static const Command take_command = {
    .serve = cp_serve_take,
    .visit = visit_CpTakeOptions,
    .done = "Took",
    .keys = cp_take_keys,
};

static const Command stop_command = { .serve = cp_serve_stop };

static const Command load_command = {
    .serve = cp_serve_load,
    .visit = visit_CpLoadOptions,
    .done = "Loaded",
    .keys = cp_load_keys,
    .bare = load_bare,
};

static const Command set_command = {
    .serve = cp_serve_set,
    .visit = visit_CpSetOptions,
    .keys = (const char *const []) { "interval", NULL },
};

static const Command run_to_command = {
    .serve = cp_serve_run_to,
    .visit = visit_CpRunOptions,
    .keys = (const char *const []) {
        "id", "max-instructions", "max-ns", "mips", "patient", "warm-up",
        "rep-once", "hidden", "report", "privilege", "marked", "stop-after",
        NULL
    },
};

static bool add_keyed(QDict *args, const Command *command, const char *word,
                      Error **errp)
{
    const char *value = strchr(word, '=');
    g_autofree char *key = g_strndup(word, value - word);

    if (!g_strv_contains(command->keys, key)) {
        g_autofree char *keys = g_strjoinv("=, ", (char **)command->keys);

        error_setg(errp, "Unknown argument '%s'; this command takes %s=", key,
                   keys);
        return false;
    }
    if (qdict_haskey(args, key)) {
        error_setg(errp, "'%s' is given twice", key);
        return false;
    }
    qdict_put_str(args, key, value + 1);
    return true;
}

static Visitor *parse_words(const QDict *qdict, const Command *command,
                            Error **errp)
{
    const char *line = qdict_get_try_str(qdict, "words");
    g_autoptr(GPtrArray) bare = g_ptr_array_new();
    g_autoptr(QDict) args = qdict_new();
    g_autoptr(GError) gerr = NULL;
    g_auto(GStrv) words = NULL;

    if (line && !g_shell_parse_argv(line, NULL, &words, &gerr)) {
        error_setg(errp, "%s", cp_has_url(line) ? "A quote is not closed"
                                                : gerr->message);
        return NULL;
    }
    for (char **word = words; word && *word; word++) {
        if (command->flags && g_strv_contains(command->flags, *word)) {
            qdict_put_str(args, *word, "on");
            continue;
        }
        if (!cp_word_has_key(*word)) {
            g_ptr_array_add(bare, *word);
        } else if (!add_keyed(args, command, *word, errp)) {
            return NULL;
        }
    }
    for (unsigned i = 0; i < bare->len; i++) {
        const char *word = bare->pdata[i];
        const char *key = command->keys[0];

        if (command->bare) {
            key = command->bare(args, word, i + 1 == bare->len);
        } else if (qdict_haskey(args, key)) {
            key = NULL;
        }
        if (cp_has_url(word) && g_strcmp0(key, "store") &&
            g_strv_contains(command->keys, "store")) {
            error_setg(errp, "Unexpected URL; the store comes first, once");
            return NULL;
        }
        if (key && command->check_bare && !command->check_bare(word, errp)) {
            return NULL;
        }
        if (!key) {
            error_setg(errp, "Unexpected '%s'; write options as key=value, and "
                       "put quotes around a name with spaces", word);
            return NULL;
        }
        qdict_put_str(args, key, word);
    }
    return qobject_input_visitor_new_keyval(QOBJECT(args));
}

static void print_and_free(CpRequest *req)
{
    Call *call = container_of(req, Call, req);

    if (req->err) {
        monitor_printf(req->opaque, "Error: %s\n", error_get_pretty(req->err));
        error_free(req->err);
    } else if (call->command->done) {
        monitor_printf(req->opaque, "%s checkpoint %" PRId64 "\n",
                       call->command->done, req->id);
    }
    if (req->options) {
        Visitor *v = qapi_dealloc_visitor_new();

        call->command->visit(v, &req->options, NULL);
        visit_free(v);
    }
    g_free(call);
}

static void resume_monitor(CpRequest *req)
{
    Monitor *mon = req->opaque;

    print_and_free(req);
    monitor_resume(mon);
}

static void run(Monitor *mon, const QDict *qdict, const Command *command)
{
    Call *call = g_new0(Call, 1);
    CpRequest *req = &call->req;
    Visitor *v;

    call->command = command;
    req->serve = command->serve;
    req->opaque = mon;
    v = command->visit ? parse_words(qdict, command, &req->err) : NULL;
    if (v) {
        command->visit(v, &req->options, &req->err);
        visit_free(v);
    }

    if (req->err) {
        print_and_free(req);
    } else if (monitor_suspend(mon) == 0) {
        req->complete = resume_monitor;
        cp_submit(req);
    } else {
        /* human-monitor-command wants the output when we return. */
        cp_submit_and_block(req);
        print_and_free(req);
    }
}

void hmp_start_cp(Monitor *mon, const QDict *qdict)
{
    run(mon, qdict, &start_command);
}

void hmp_take_cp(Monitor *mon, const QDict *qdict)
{
    run(mon, qdict, &take_command);
}

void hmp_stop_cp(Monitor *mon, const QDict *qdict)
{
    run(mon, qdict, &stop_command);
}

void hmp_load_cp(Monitor *mon, const QDict *qdict)
{
    run(mon, qdict, &load_command);
}

void hmp_set_cp(Monitor *mon, const QDict *qdict)
{
    run(mon, qdict, &set_command);
}

void hmp_set_cp_link(Monitor *mon, const QDict *qdict)
{
    const Command command = {
        .keys = (const char *const []) {
            "id", "delay-us", "bandwidth", "loss-ppm", "down", NULL
        },
    };
    g_autoptr(CpSetLinkOptions) opts = NULL;
    Error *err = NULL;
    Visitor *v = parse_words(qdict, &command, &err);

    if (v && visit_type_CpSetLinkOptions(v, NULL, &opts, &err)) {
        qapi_free_CpLinkSettings(cp_link_set(opts, &err));
    }
    visit_free(v);
    hmp_handle_error(mon, err);
}

void hmp_run_to_cp(Monitor *mon, const QDict *qdict)
{
    run(mon, qdict, &run_to_command);
}

void hmp_cancel_run_to_cp(Monitor *mon, const QDict *qdict)
{
    Error *err = NULL;

    cp_sim_cancel(&err);
    hmp_handle_error(mon, err);
}
