/*
 * HMP commands
 *
 * They take the QMP arguments as words: key=value, or a bare value where its
 * place or its look says which key is meant.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hmp.h"
#include "checkpoint/sim.h"
#include "cp/checkpoint/engine/engine.h"
#include "cp/checkpoint/store/store.h"
#include "monitor/hmp.h"
#include "monitor/monitor.h"
#include "qapi/error.h"
#include "qapi/qapi-visit-checkpoint.h"
#include "qapi/qobject-input-visitor.h"
#include "qemu/cutils.h"
#include "qobject/qdict.h"
#include "words.h"

typedef struct Syntax {
    const char *const *keys;
    /* The key for a bare @word, given the others so far; NULL if none. */
    const char *(*bare)(const QDict *args, const char *word, bool last);
    const char *const *flags; /* keys that mean key=on by themselves */
    bool (*check_bare)(const char *word, Error **errp); /* optional */
} Syntax;

static const char *start_bare(const QDict *args, const char *word, bool last)
{
    return qdict_haskey(args, "store") ? NULL : "store";
}

static const char *take_bare(const QDict *args, const char *word, bool last)
{
    return qdict_haskey(args, "label") ? NULL : "label";
}

static const char *load_bare(const QDict *args, const char *word, bool last)
{
    bool is_id = *word && !word[strspn(word, "0123456789")];
    bool chosen = qdict_haskey(args, "id") || qdict_haskey(args, "label");
    g_autoptr(CpStatus) status = cp_status();
    bool has_store = status->store || status->in_memory;

    if (!qdict_haskey(args, "store") &&
        (!last || chosen || (!is_id && (!has_store || strchr(word, '/') ||
                                        cp_store_exists(word))))) {
        return "store";
    }
    return chosen ? NULL : is_id ? "id" : "label";
}

static const char *set_bare(const QDict *args, const char *word, bool last)
{
    return qdict_haskey(args, "interval") ? NULL : "interval";
}

static const char *run_to_bare(const QDict *args, const char *word, bool last)
{
    return qdict_haskey(args, "id") ? NULL : "id";
}

static const Syntax start_syntax = {
    cp_start_keys, start_bare, cp_start_flags, cp_check_store_word,
};

static const Syntax take_syntax = {
    (const char *const []) { "label", NULL },
    take_bare,
};

static const Syntax load_syntax = {
    (const char *const []) {
        "store", "id", "label", "backing-dir", "lazy", "member", "disks",
        "key-secret", NULL
    },
    load_bare,
};

static const Syntax set_syntax = {
    (const char *const []) { "interval", NULL },
    set_bare,
};

static const Syntax run_to_syntax = {
    (const char *const []) {
        "id", "max-instructions", "max-ns", "mips", "patient", "warm-up",
        "rep-once", NULL
    },
    run_to_bare,
};

static bool add_keyed(QDict *args, const Syntax *syntax, const char *word,
                      Error **errp)
{
    const char *value = strchr(word, '=');
    g_autofree char *key = g_strndup(word, value - word);

    if (!g_strv_contains(syntax->keys, key)) {
        g_autofree char *keys = g_strjoinv("=, ", (char **)syntax->keys);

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

static Visitor *parse_words(const QDict *qdict, const Syntax *syntax,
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
        if (syntax->flags && g_strv_contains(syntax->flags, *word)) {
            qdict_put_str(args, *word, "on");
            continue;
        }
        /* No key has a slash, so ./cpus=2.cp is a path. */
        if ((*word)[strcspn(*word, "/=")] != '=') {
            g_ptr_array_add(bare, *word);
        } else if (!add_keyed(args, syntax, *word, errp)) {
            return NULL;
        }
    }
    for (unsigned i = 0; i < bare->len; i++) {
        const char *word = bare->pdata[i];
        const char *key = syntax->bare(args, word, i + 1 == bare->len);

        if (cp_has_url(word) && g_strcmp0(key, "store") &&
            g_strv_contains(syntax->keys, "store")) {
            error_setg(errp, "Unexpected URL; the store comes first, once");
            return NULL;
        }
        if (key && syntax->check_bare && !syntax->check_bare(word, errp)) {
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
    Monitor *mon = req->opaque;

    if (req->err) {
        monitor_printf(mon, "Error: %s\n", error_get_pretty(req->err));
        error_free(req->err);
    } else if (req->type == CP_REQUEST_TAKE) {
        monitor_printf(mon, "Took checkpoint %" PRId64 "\n", req->id);
    } else if (req->type == CP_REQUEST_LOAD) {
        monitor_printf(mon, "Loaded checkpoint %" PRId64 "\n", req->id);
    }

    if (req->type == CP_REQUEST_START) {
        qapi_free_CpStartOptions(req->start);
    } else if (req->type == CP_REQUEST_TAKE) {
        qapi_free_CpTakeOptions(req->take);
    } else if (req->type == CP_REQUEST_LOAD) {
        qapi_free_CpLoadOptions(req->load);
    } else if (req->type == CP_REQUEST_SET) {
        qapi_free_CpSetOptions(req->set);
    } else if (req->type == CP_REQUEST_RUN_TO) {
        qapi_free_CpRunOptions(req->run_to);
    }
    g_free(req);
}

static void resume_monitor(CpRequest *req)
{
    Monitor *mon = req->opaque;

    print_and_free(req);
    monitor_resume(mon);
}

static void run(Monitor *mon, const QDict *qdict, CpRequestType type,
                const Syntax *syntax)
{
    CpRequest *req = g_new(CpRequest, 1);
    Visitor *v;

    *req = (CpRequest) { .type = type, .opaque = mon };
    v = syntax ? parse_words(qdict, syntax, &req->err) : NULL;
    if (v && type == CP_REQUEST_START) {
        visit_type_CpStartOptions(v, NULL, &req->start, &req->err);
    } else if (v && type == CP_REQUEST_TAKE) {
        visit_type_CpTakeOptions(v, NULL, &req->take, &req->err);
    } else if (v && type == CP_REQUEST_SET) {
        visit_type_CpSetOptions(v, NULL, &req->set, &req->err);
    } else if (v && type == CP_REQUEST_RUN_TO) {
        visit_type_CpRunOptions(v, NULL, &req->run_to, &req->err);
    } else if (v) {
        visit_type_CpLoadOptions(v, NULL, &req->load, &req->err);
    }
    visit_free(v);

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
    run(mon, qdict, CP_REQUEST_START, &start_syntax);
}

void hmp_take_cp(Monitor *mon, const QDict *qdict)
{
    run(mon, qdict, CP_REQUEST_TAKE, &take_syntax);
}

void hmp_stop_cp(Monitor *mon, const QDict *qdict)
{
    run(mon, qdict, CP_REQUEST_STOP, NULL);
}

void hmp_load_cp(Monitor *mon, const QDict *qdict)
{
    run(mon, qdict, CP_REQUEST_LOAD, &load_syntax);
}

void hmp_set_cp(Monitor *mon, const QDict *qdict)
{
    run(mon, qdict, CP_REQUEST_SET, &set_syntax);
}

void hmp_run_to_cp(Monitor *mon, const QDict *qdict)
{
    run(mon, qdict, CP_REQUEST_RUN_TO, &run_to_syntax);
}

void hmp_cancel_run_to_cp(Monitor *mon, const QDict *qdict)
{
    Error *err = NULL;

    cp_sim_cancel(&err);
    hmp_handle_error(mon, err);
}

/* Offer the folders that @word, from its byte @skip on, could be a path to. */
static void complete_folder(ReadLineState *rs, const char *word, size_t skip)
{
    const char *slash = strrchr(word + skip, '/');
    g_autofree char *head = g_strndup(word, slash ? slash + 1 - word : skip);
    g_autoptr(GDir) dir = g_dir_open(slash ? head + skip : ".", 0, NULL);
    const char *name;

    while (dir && (name = g_dir_read_name(dir))) {
        g_autofree char *path = g_strconcat(head, name, NULL);

        if (g_file_test(path + skip, G_FILE_TEST_IS_DIR)) {
            g_autofree char *offer =
                g_strconcat(path, cp_store_exists(path + skip) ? "" : "/",
                            NULL);

            readline_add_completion_of(rs, word, offer);
        }
    }
}

static void complete(ReadLineState *rs, const Syntax *syntax, const char *word,
                     bool may_be_store)
{
    const char *value;

    readline_set_completion_index(rs, strlen(word));
    if (strstart(word, "store=", &value) ||
        strstart(word, "backing-dir=", &value)) {
        complete_folder(rs, word, value - word);
    } else if (may_be_store) {
        complete_folder(rs, word, 0);
    }
    for (const char *const *key = syntax->keys; *key; key++) {
        g_autofree char *offer = g_strconcat(*key, "=", NULL);

        readline_add_completion_of(rs, word, offer);
    }

    /* Type a lone key ourselves: readline would put a space after it. */
    if (rs->nb_completions == 1 && g_str_has_suffix(rs->completions[0], "=")) {
        g_autofree char *key = rs->completions[0];

        rs->nb_completions = 0;
        for (const char *c = key + strlen(word); *c; c++) {
            readline_handle_byte(rs, *c);
        }
    }
}

void start_cp_completion(ReadLineState *rs, int nb_args, const char *str)
{
    complete(rs, &start_syntax, str, nb_args == 2);
}

void load_cp_completion(ReadLineState *rs, int nb_args, const char *str)
{
    complete(rs, &load_syntax, str, nb_args == 2);
}
