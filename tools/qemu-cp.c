/*
 * qemu-cp: look into checkpoint stores, and look after them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <getopt.h>
#include "qemu/cutils.h"
#include "qemu/error-report.h"
#include "image.h"
#include "output.h"
#include "qemu-cp.h"

#define EXIT_WRONG_CALL 2

typedef enum OptionId {
    OPT_ARGUMENT = 1, /* getopt's code for what is no option */
    OPT_RAM,
    OPT_CORE,
    OPT_PAGING,
    OPT_DISK,
    OPT_OVERLAY,
    OPT_OVERLAYS,
    OPT_KEEP,
    OPT_KEEP_LAST,
    OPT_KEEP_LABELLED,
    OPT_DROP_LABELLED,
    OPT_DRY_RUN,
    OPT_CHECKPOINTS,
    OPT_STANDALONE,
    OPT_BACKING_DIR,
    OPT_KEY_FILE,
    OPT_BACKING_KEY_FILE,
    OPT_NEW_KEY_FILE,
    OPT_PLAIN,
    OPT_MEMBER,
    OPT_JSON,
    OPT_HELP,
    OPT_END,
} OptionId;

typedef struct Option {
    const char *name;
    const char *value; /* NULL for a flag */
    const char *commands; /* as in "copy or export"; NULL for any */
    const char *help;
} Option;

typedef struct Command {
    const char *name;
    CommandFunc *run;
    int least, most; /* arguments, STORE included */
    const char *usage;
    const char *summary;
    const char *details;
} Command;

static const Option options[OPT_END] = {
    [OPT_RAM] = { "ram", "FILE", "export",
        "Write memory raw, each byte at its guest-physical address" },
    [OPT_CORE] = { "core", "FILE", "export",
        "Write an ELF core, for gdb, crash or Volatility" },
    [OPT_DISK] = { "disk", "NAME FILE", "export",
        "Write that drive as a qcow2 image that needs no other" },
    [OPT_PAGING] = { "paging", NULL, "export",
        "Give the core the guest's virtual addresses, for gdb" },
    [OPT_OVERLAY] = { "overlay", "FILE", "export",
        "Take the --disk from this kept overlay, not a CHECKPOINT" },
    [OPT_OVERLAYS] = { "overlays", NULL, "list",
        "List only the kept overlays" },
    [OPT_KEEP] = { "keep", "LIST", "prune", "Keep these" },
    [OPT_KEEP_LAST] = { "keep-last", "N", "prune", "Keep the newest N" },
    [OPT_KEEP_LABELLED] = { "keep-labelled", NULL, "prune",
        "Keep those with a label, too; the default" },
    [OPT_DROP_LABELLED] = { "drop-labelled", NULL, "prune",
        "Let a label be no reason to keep one" },
    [OPT_DRY_RUN] = { "dry-run", NULL, "prune", "Only say what would go" },
    [OPT_CHECKPOINTS] = { "checkpoints", "LIST", "copy", "Copy only these" },
    [OPT_STANDALONE] = { "standalone", NULL, "copy",
        "Take the backing images' data into the copy" },
    [OPT_BACKING_DIR] = { "backing-dir", "DIR", NULL,
        "Look for backing images here first" },
    [OPT_KEY_FILE] = { "key-file", "FILE", NULL,
        "Read the passphrase here; what is written gets it too" },
    [OPT_BACKING_KEY_FILE] = { "backing-key-file", "FILE", NULL,
        "That of the backing images, if it is another" },
    [OPT_NEW_KEY_FILE] = { "new-key-file", "FILE", "copy or export",
        "Give what is written this passphrase instead" },
    [OPT_PLAIN] = { "plain", NULL, "copy or export",
        "Write in the clear what was encrypted" },
    [OPT_MEMBER] = { "member", "NAME", NULL,
        "Of a group's CHECKPOINT, take this VM" },
    [OPT_JSON] = { "json", NULL, NULL, "Print one JSON document" },
    [OPT_HELP] = { "help", NULL, NULL, "Print this text" },
};

static const Command commands[] = {
    { "list", cmd_list, 1, 1, "STORE", "List the checkpoints",
      "In the drawing, o has no ancestor here, * follows from the one above\n"
      "it, and + is where a branch forks off.  STATE marks a guest that had\n"
      "powered off or crashed.  Overlays hold what a loaded guest wrote." },
    { "info", cmd_info, 1, 2, "STORE [CHECKPOINT]",
      "Show the machine, the sizes and the savings",
      "Without CHECKPOINT, the sizes are sums and the machine is the newest." },
    { "stats", cmd_stats, 1, 1, "STORE", "Print a row of CSV a checkpoint",
      "Pages, blocks and chunks are all 4 KiB." },
    { "verify", cmd_verify, 1, 1, "STORE",
      "Read everything, and name what is damaged",
      "The exit status is 1 if there is any damage." },
    { "diff", cmd_diff, 3, 3, "STORE A B",
      "List the ranges of RAM and disks that differ",
      "RAM is given by its guest-physical address in B.  What has none there is\n"
      "unmapped, and is given by its offset in the RAM block." },
    { "export", cmd_export, 2, 2,
      "STORE CHECKPOINT --ram FILE|--core FILE|--disk NAME FILE",
      "Write memory or disks to files",
      "Several may be given.  A FILE appears only when all are whole.\n"
      "The image of an --overlay has its snapshots too." },
    { "prune", cmd_prune, 1, 1, "STORE --keep LIST|--keep-last N",
      "Drop the others, and give their space back",
      "What any of the options keeps is kept, and so is what has a label.  VMs\n"
      "may use the store too." },
    { "copy", cmd_copy, 2, 2, "SOURCE DEST",
      "Copy to another store what it lacks",
      "DEST is created if need be.  Checkpoints keep their ids, and a copy that\n"
      "was cut short goes on where it ended." },
};

static const char terms[] =
    "A STORE is a folder or, for reading, an http(s) URL.  A CHECKPOINT is an\n"
    "id or a label.  A LIST has those and ranges, as in 0,booted,3-10.\n"
    "Exit status: 0 good, 1 failed, 2 wrong call.";

static const Command *command;
static const char *key_file, *backing_key_file, *new_key_file;

void wrong_call(const char *fmt, ...)
{
    g_autofree char *text = NULL;
    va_list ap;

    va_start(ap, fmt);
    text = g_strdup_vprintf(fmt, ap);
    va_end(ap);
    complain("%s", text);
    fprintf(stderr, "See 'qemu-cp %s%s--help'.\n", command ? command->name : "",
            command ? " " : "");
    exit(EXIT_WRONG_CALL);
}

static bool applies(const Option *option)
{
    return option->name && (!option->commands ||
                            (command && strstr(option->commands,
                                               command->name)));
}

static G_NORETURN void finish(bool ok)
{
    clear_progress();
    if (fflush(stdout) || ferror(stdout)) {
        complain("Cannot write the output: %s", strerror(errno));
        ok = false;
    }
    exit(ok ? EXIT_SUCCESS : EXIT_FAILURE);
}

static G_NORETURN void help(void)
{
    g_autoptr(Table) listing = table_new("ll");
    g_autoptr(Table) table = table_new("ll");

    if (command) {
        printf("Usage: qemu-cp %s %s [OPTION]...\n\n%s.\n%s\n\n", command->name,
               command->usage, command->summary, command->details);
    } else {
        puts("Usage: qemu-cp COMMAND STORE ...\n\n"
             "Look into checkpoint stores, and look after them.\n");
        for (int i = 0; i < ARRAY_SIZE(commands); i++) {
            table_add(listing, "  %s", commands[i].name);
            table_add(listing, "%s", commands[i].summary);
        }
        table_print(listing);
        puts("\nEach has its own --help.\n");
    }
    for (const Option *o = options; o < options + OPT_END; o++) {
        if (applies(o)) {
            table_add(table, "  --%s %s", o->name, o->value ?: "");
            table_add(table, "%s", o->help);
        }
    }
    table_print(table);
    printf("\n%s\n", terms);
    finish(true);
}

static void add_export(Call *call, ExportKind kind, const char *drive,
                       const char *path)
{
    Export export = { kind, drive, path };

    if (!path || !*path || g_str_has_prefix(path, "--")) {
        wrong_call("%s", drive ? "--disk takes the NAME of a drive and a FILE"
                               : "The FILE to export to is missing");
    }
    g_array_append_val(call->exports, export);
}

static void add_argument(GPtrArray *args, char *arg)
{
    if (command) {
        g_ptr_array_add(args, arg);
        return;
    }
    for (int i = 0; i < ARRAY_SIZE(commands); i++) {
        if (g_str_equal(arg, commands[i].name)) {
            command = &commands[i];
            return;
        }
    }
    wrong_call("There is no command '%s'", arg);
}

static void set_option(Call *call, OptionId id, char **argv)
{
    guint64 count;

    switch (id) {
    case OPT_RAM:
        add_export(call, EXPORT_RAM, NULL, optarg);
        break;
    case OPT_CORE:
        add_export(call, EXPORT_CORE, NULL, optarg);
        break;
    case OPT_DISK:
        add_export(call, EXPORT_DISK, optarg, argv[optind++]);
        break;
    case OPT_PAGING:
        call->paging = true;
        break;
    case OPT_OVERLAY:
        call->overlay = optarg;
        break;
    case OPT_OVERLAYS:
        call->only_overlays = true;
        break;
    case OPT_KEEP:
    case OPT_CHECKPOINTS:
        g_ptr_array_add(call->lists, optarg);
        break;
    case OPT_KEEP_LAST:
        if (!g_ascii_string_to_unsigned(optarg, 10, 1, UINT64_MAX, &count,
                                        NULL)) {
            wrong_call("--keep-last takes a number from 1 up, not '%s'",
                       optarg);
        }
        call->keep_last = MAX(call->keep_last, count);
        break;
    case OPT_KEEP_LABELLED:
        call->keep_labelled = true;
        break;
    case OPT_DROP_LABELLED:
        call->drop_labelled = true;
        break;
    case OPT_DRY_RUN:
        call->dry_run = true;
        break;
    case OPT_STANDALONE:
        call->standalone = true;
        break;
    case OPT_BACKING_DIR:
        call->backing_dir = optarg;
        break;
    case OPT_KEY_FILE:
        key_file = optarg;
        break;
    case OPT_BACKING_KEY_FILE:
        backing_key_file = optarg;
        break;
    case OPT_NEW_KEY_FILE:
        new_key_file = optarg;
        break;
    case OPT_PLAIN:
        call->plain = true;
        break;
    case OPT_MEMBER:
        call->member = optarg;
        break;
    case OPT_JSON:
        call->json = call->json ?: json_writer_new(true);
        break;
    default:
        g_assert_not_reached();
    }
}

static void parse_options(Call *call, GPtrArray *args, int argc, char **argv)
{
    struct option longs[OPT_END] = { { "version", no_argument, NULL, 'V' } };
    bool wants_help = false;
    int id, count = 1;

    for (id = OPT_ARGUMENT + 1; id < OPT_END; id++) {
        longs[count++] = (struct option) {
            options[id].name,
            options[id].value ? required_argument : no_argument, NULL, id,
        };
    }
    for (int at = optind;
         (id = getopt_long(argc, argv, "-:hV", longs, NULL)) != -1;
         at = optind) {
        if (id == OPT_ARGUMENT) {
            add_argument(args, optarg);
        } else if (id == 'h' || id == OPT_HELP) {
            wants_help = true;
        } else if (id == 'V') {
            puts("qemu-cp version " QEMU_VERSION);
            finish(true);
        } else if (id == ':') {
            wrong_call("--%s needs its %s", options[optopt].name,
                       options[optopt].value);
        } else if (id == '?') {
            wrong_call("There is no option '%s'", argv[at]);
        } else if (!applies(&options[id])) {
            wrong_call("--%s goes after the command %s", options[id].name,
                       options[id].commands);
        } else {
            set_option(call, id, argv);
        }
    }
    while (optind < argc) {
        add_argument(args, argv[optind++]);
    }
    if (wants_help) {
        help();
    }
}

/* Returns the STORE. */
static const char *parse(Call *call, int argc, char **argv)
{
    g_autoptr(GPtrArray) args = g_ptr_array_new();

    parse_options(call, args, argc, argv);
    if (!command) {
        wrong_call("Name a command, as in 'qemu-cp list STORE'");
    }
    if (args->len > command->most) {
        wrong_call("'%s' is one argument too many for 'qemu-cp %s %s'",
                   (char *)args->pdata[command->most], command->name,
                   command->usage);
    }
    if (call->overlay &&
        (args->len > 1 || call->exports->len != 1 ||
         !g_array_index(call->exports, Export, 0).drive)) {
        wrong_call("--overlay goes with one --disk, and with no CHECKPOINT");
    }
    if (args->len + !!call->overlay < command->least ||
        g_ptr_array_find_with_equal_func(args, "", g_str_equal, NULL) ||
        (command->run == cmd_export && !call->exports->len) ||
        (command->run == cmd_prune && !call->lists->len && !call->keep_last)) {
        wrong_call("Something is missing from 'qemu-cp %s %s'", command->name,
                   command->usage);
    }
    if (call->keep_labelled && call->drop_labelled) {
        wrong_call("Give --keep-labelled or --drop-labelled, not both");
    }
    if (call->plain && new_key_file) {
        wrong_call("Give --plain or --new-key-file, not both");
    }
    if (call->member && (args->len < 2 || command->run == cmd_copy)) {
        wrong_call("--member goes with a CHECKPOINT");
    }
    for (unsigned i = 1; i < args->len; i++) {
        call->args[i - 1] = args->pdata[i];
    }
    return args->pdata[0];
}

/* Every byte counts, a final newline too, as for QEMU's secret objects. */
static bool read_key(const char *path, GBytes **key, Error **errp)
{
    g_autoptr(GError) err = NULL;
    char *data;
    size_t size;

    if (!path) {
        return true;
    }
    if (!g_file_get_contents(path, &data, &size, &err)) {
        error_setg(errp, "Cannot read the passphrase: %s", err->message);
        return false;
    }
    *key = g_bytes_new_take(data, size);
    if (!size) {
        error_setg(errp, "Key file '%s' is empty", path);
    }
    return size;
}

GBytes *output_key(const Call *call)
{
    return call->plain ? NULL : call->new_key ?: call->key ?: call->backing_key;
}

static bool run(Call *call, const char *store, Error **errp)
{
    if (!read_key(key_file, &call->key, errp) ||
        !read_key(backing_key_file, &call->backing_key, errp) ||
        !read_key(new_key_file, &call->new_key, errp)) {
        return false;
    }
    image_set_key(call->backing_key ?: call->key);
    call->store = cp_store_open(store, call->key, errp);
    return call->store && command->run(call, errp);
}

static void print_json(JSONWriter *json, const Error *err)
{
    if (!*json_writer_get(json)) {
        json_writer_start_object(json, NULL);
        json_writer_str(json, "error", error_get_pretty(err));
        json_writer_end_object(json);
    }
    clear_progress();
    puts(json_writer_get(json));
}

int main(int argc, char **argv)
{
    /* Static, since it lasts until the exit. */
    static Call call;
    Error *err = NULL;
    bool ok;

    error_init(argv[0]);
    qemu_init_exec_dir(argv[0]);
    /* Let a limit on file sizes be an error like any other. */
    signal(SIGXFSZ, SIG_IGN);

    call.lists = g_ptr_array_new();
    call.exports = g_array_new(false, false, sizeof(Export));
    ok = run(&call, parse(&call, argc, argv), &err);

    if (call.json) {
        print_json(call.json, err);
    }
    if (!ok) {
        complain("%s", error_get_pretty(err));
        error_free(err);
    }
    cp_store_unref(call.store);
    finish(ok);
}
