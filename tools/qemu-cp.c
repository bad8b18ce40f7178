/*
 * qemu-cp: look into checkpoint stores, and look after them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <getopt.h>
#include "cp/util/duration.h"
#include "qemu/cutils.h"
#include "qemu/error-report.h"
#include "image.h"
#include "output.h"
#include "qemu-cp.h"

#define EXIT_WRONG_CALL 2
/* getopt_long()'s code for what is no option, and the one for options[0] */
#define OPT_ARGUMENT 1
#define OPT_FIRST 256

typedef struct Option {
    const char *name;
    const char *value; /* NULL for a flag */
    const char *commands; /* as in "copy or export"; NULL for any */
    const char *help;

    /* Exactly one of these takes it. */
    bool *flag;
    const char **text;
    void (*parse)(char **argv); /* reads optarg */
} Option;

typedef struct Command {
    const char *name;
    CommandFunc *run;
    int min_args, max_args; /* STORE included */
    const char *usage;
    const char *summary;
    const char *details;
} Command;

/* What the command line says */
static const Command *command;
static Call call = { .wait_us = -1 };
static const char *backing_dir, *key_file, *backing_key_file, *new_key_file;
static bool keep_labelled, wants_json, wants_help;

static void add_export(ExportKind kind, const char *drive, const char *path)
{
    Export export = { kind, drive, path };

    if (!path || !*path || g_str_has_prefix(path, "--")) {
        wrong_call("%s", drive ? "--disk takes the NAME of a drive and a FILE"
                               : "The FILE to export to is missing");
    }
    g_array_append_val(call.exports, export);
}

static void parse_ram(char **argv)
{
    add_export(EXPORT_RAM, NULL, optarg);
}

static void parse_core(char **argv)
{
    add_export(EXPORT_CORE, NULL, optarg);
}

static void parse_disk(char **argv)
{
    add_export(EXPORT_DISK, optarg, argv[optind++]);
}

static void parse_list(char **argv)
{
    g_ptr_array_add(call.lists, optarg);
}

/* An option that is given twice keeps what either would. */
static void parse_count(const char *option, uint64_t *rule)
{
    guint64 count;

    if (!g_ascii_string_to_unsigned(optarg, 10, 1, UINT64_MAX, &count, NULL)) {
        wrong_call("%s takes a number from 1 up, not '%s'", option, optarg);
    }
    *rule = MAX(*rule, count);
}

static void parse_keep_last(char **argv)
{
    parse_count("--keep-last", &call.rules.last);
}

static void parse_keep_minutely(char **argv)
{
    parse_count("--keep-minutely", &call.rules.periods[CP_MINUTE]);
}

static void parse_keep_hourly(char **argv)
{
    parse_count("--keep-hourly", &call.rules.periods[CP_HOUR]);
}

static void parse_keep_daily(char **argv)
{
    parse_count("--keep-daily", &call.rules.periods[CP_DAY]);
}

static void parse_keep_within(char **argv)
{
    Error *err = NULL;
    int64_t us;

    if (!cp_duration_parse("--keep-within", optarg, false, &us, &err)) {
        wrong_call("%s", error_get_pretty(err));
    }
    call.rules.within_us = MAX(call.rules.within_us, us);
}

static void parse_wait(char **argv)
{
    Error *err = NULL;

    if (!cp_duration_parse("--wait", optarg, true, &call.wait_us, &err)) {
        wrong_call("%s", error_get_pretty(err));
    }
}

static const Option options[] = {
    { "ram", "FILE", "export", .parse = parse_ram,
      .help = "Write memory raw, each byte at its guest-physical address" },
    { "core", "FILE", "export", .parse = parse_core,
      .help = "Write an ELF core, for gdb, crash or Volatility" },
    { "paging", NULL, "export", .flag = &call.paging,
      .help = "Give the core the guest's virtual addresses, for gdb" },
    { "disk", "NAME FILE", "export", .parse = parse_disk,
      .help = "Write that drive as an image that needs no other" },
    { "format", "FORMAT", "export", .text = &call.format,
      .help = "Write each --disk as qcow2, the default, or as sparse raw" },
    { "overlay", "FILE", "export", .text = &call.overlay,
      .help = "Take the --disk from this kept overlay, not a CHECKPOINT" },
    { "overlays", NULL, "list", .flag = &call.only_overlays,
      .help = "List only the kept overlays" },
    { "keep", "LIST", "prune", .parse = parse_list, .help = "Keep these" },
    { "keep-last", "N", "prune or copy", .parse = parse_keep_last,
      .help = "Keep the newest N" },
    { "keep-within", "TIME", "prune or copy", .parse = parse_keep_within,
      .help = "Keep all within this of the newest, as in 90s or 2h" },
    { "keep-minutely", "N", "prune", .parse = parse_keep_minutely,
      .help = "Keep the last of each of the latest N minutes" },
    { "keep-hourly", "N", "prune", .parse = parse_keep_hourly,
      .help = "The same for hours" },
    { "keep-daily", "N", "prune", .parse = parse_keep_daily,
      .help = "The same for days, in local time" },
    { "keep-labelled", NULL, "prune", .flag = &keep_labelled,
      .help = "Keep those with a label, too; the default" },
    { "drop-labelled", NULL, "prune", .flag = &call.drop_labelled,
      .help = "Let a label be no reason to keep one" },
    { "dry-run", NULL, "prune", .flag = &call.dry_run,
      .help = "Only say what would go" },
    { "checkpoints", "LIST", "copy", .parse = parse_list,
      .help = "Copy only these" },
    { "standalone", NULL, "copy", .flag = &call.standalone,
      .help = "Take the backing images' data into the copy" },
    { "follow", NULL, "copy", .flag = &call.follow,
      .help = "Keep DEST up to date while a VM writes SOURCE" },
    { "wait", "TIME", "copy", .parse = parse_wait,
      .help = "End after so long with no checkpoint and no known VM" },
    { "set-aside", "DIR", "copy", .text = &call.aside,
      .help = "Move DEST's own later checkpoints to this new store" },
    { "backing-dir", "DIR", .text = &backing_dir,
      .help = "Look for backing images here first" },
    { "key-file", "FILE", .text = &key_file,
      .help = "Read the passphrase here; what is written gets it too" },
    { "backing-key-file", "FILE", .text = &backing_key_file,
      .help = "That of the backing images, if it is another" },
    { "new-key-file", "FILE", "copy or export", .text = &new_key_file,
      .help = "Give what is written this passphrase instead" },
    { "plain", NULL, "copy or export", .flag = &call.plain,
      .help = "Write in the clear what was encrypted" },
    { "member", "NAME", .text = &call.member,
      .help = "Of a group's CHECKPOINT, take this VM" },
    { "json", .flag = &wants_json, .help = "Print one JSON document" },
    { "help", .flag = &wants_help, .help = "Print this text" },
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
    { "prune", cmd_prune, 1, 1, "STORE --keep LIST|--keep-last N|--keep-...",
      "Drop the others, and give their space back",
      "What any of the options keeps is kept, and so is what has a label.  VMs\n"
      "may use the store too.  A TIME has ms, s, m (minutes), h or d.  Only\n"
      "minutes, hours and days that have a checkpoint count; while there are\n"
      "fewer than N, the oldest checkpoint is kept as well." },
    { "copy", cmd_copy, 2, 2, "SOURCE DEST",
      "Copy to another store what it lacks",
      "DEST is created if need be.  Checkpoints keep their ids, and a copy that\n"
      "was cut short goes on where it ended.\n"
      "With --follow the newest comes first, and a copy is dropped when SOURCE\n"
      "drops it, unless it has a label or a --keep option keeps it.  A URL does\n"
      "not tell whether a VM writes it, so end that with Ctrl-C or --wait." },
};

static const char terms[] =
    "A STORE is a folder or, for reading, an http(s) URL.  A CHECKPOINT is an\n"
    "id or a label.  A LIST has those and ranges, as in 0,booted,3-10.\n"
    "Exit status: 0 good, 1 failed, 2 wrong call.";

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
    return !option->commands ||
           (command && strstr(option->commands, command->name));
}

/* Returns the exit status. */
static int flush_output(bool ok)
{
    clear_progress();
    if (fflush(stdout) || ferror(stdout)) {
        complain("Cannot write the output: %s", strerror(errno));
        ok = false;
    }
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

static G_NORETURN void finish(bool ok)
{
    exit(flush_output(ok));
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
    for (const Option *o = options; o < options + ARRAY_SIZE(options); o++) {
        if (applies(o)) {
            table_add(table, "  --%s %s", o->name, o->value ?: "");
            table_add(table, "%s", o->help);
        }
    }
    table_print(table);
    printf("\n%s\n", terms);
    finish(true);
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

static void set_option(const Option *option, char **argv)
{
    if (!applies(option)) {
        wrong_call("--%s goes after the command %s", option->name,
                   option->commands);
    } else if (option->flag) {
        *option->flag = true;
    } else if (option->text) {
        *option->text = optarg;
    } else {
        option->parse(argv);
    }
}

static void parse_options(GPtrArray *args, int argc, char **argv)
{
    /* --version comes first, and an entry of zeros last. */
    struct option longs[ARRAY_SIZE(options) + 2] = {
        { .name = "version", .val = 'V' },
    };
    int id;

    for (int i = 0; i < ARRAY_SIZE(options); i++) {
        longs[i + 1] = (struct option) {
            .name = options[i].name,
            .has_arg = options[i].value ? required_argument : no_argument,
            .val = OPT_FIRST + i,
        };
    }
    for (int at = optind;
         (id = getopt_long(argc, argv, "-:hV", longs, NULL)) != -1;
         at = optind) {
        if (id == OPT_ARGUMENT) {
            add_argument(args, optarg);
        } else if (id == 'h') {
            wants_help = true;
        } else if (id == 'V') {
            puts("qemu-cp version " QEMU_VERSION);
            finish(true);
        } else if (id == ':') {
            wrong_call("--%s needs its %s", options[optopt - OPT_FIRST].name,
                       options[optopt - OPT_FIRST].value);
        } else if (id == '?') {
            wrong_call("There is no option '%s'", argv[at]);
        } else {
            set_option(&options[id - OPT_FIRST], argv);
        }
    }
    while (optind < argc) {
        add_argument(args, argv[optind++]);
    }
    if (wants_help) {
        help();
    }
}

static void check_follow(void)
{
    if (call.follow && call.lists->len) {
        wrong_call("Give --follow or --checkpoints, not both");
    }
    if (call.follow && call.standalone) {
        wrong_call("--follow does not take in backing images; they never "
                   "change, so copy them once to where DEST is to be loaded");
    }
    if (call.aside && !*call.aside) {
        wrong_call("--set-aside needs its DIR");
    }
    if (!call.follow && (call.aside || call.wait_us >= 0 || call.rules.last ||
                         call.rules.within_us)) {
        wrong_call("With copy, --wait, --set-aside, --keep-last and "
                   "--keep-within go with --follow");
    }
}

/* Returns the STORE. */
static const char *parse(int argc, char **argv)
{
    g_autoptr(GPtrArray) args = g_ptr_array_new();

    parse_options(args, argc, argv);
    if (!command) {
        wrong_call("Name a command, as in 'qemu-cp list STORE'");
    }
    if (args->len > command->max_args) {
        wrong_call("'%s' is one argument too many for 'qemu-cp %s %s'",
                   (char *)args->pdata[command->max_args], command->name,
                   command->usage);
    }
    if (call.overlay &&
        (args->len > 1 || call.exports->len != 1 ||
         !g_array_index(call.exports, Export, 0).drive)) {
        wrong_call("--overlay goes with one --disk, and with no CHECKPOINT");
    }
    if (args->len + !!call.overlay < command->min_args ||
        g_ptr_array_find_with_equal_func(args, "", g_str_equal, NULL) ||
        (command->run == cmd_export && !call.exports->len) ||
        (command->run == cmd_prune && !call.lists->len && !call.rules.last &&
         !cp_rules_by_age(&call.rules))) {
        wrong_call("Something is missing from 'qemu-cp %s %s'", command->name,
                   command->usage);
    }
    if (keep_labelled && call.drop_labelled) {
        wrong_call("Give --keep-labelled or --drop-labelled, not both");
    }
    if (call.plain && new_key_file) {
        wrong_call("Give --plain or --new-key-file, not both");
    }
    if (call.member && (args->len < 2 || command->run == cmd_copy)) {
        wrong_call("--member goes with a CHECKPOINT");
    }
    if (command->run == cmd_copy) {
        check_follow();
    }
    for (unsigned i = 1; i < args->len; i++) {
        call.args[i - 1] = args->pdata[i];
    }
    call.json = wants_json ? json_writer_new(!call.follow) : NULL;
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

static bool run(const char *store, Error **errp)
{
    /* Static, since they last until the exit. */
    static GBytes *backing_key, *new_key;

    if (!read_key(key_file, &call.key, errp) ||
        !read_key(backing_key_file, &backing_key, errp) ||
        !read_key(new_key_file, &new_key, errp)) {
        return false;
    }
    image_configure(backing_dir, backing_key ?: call.key);
    if (!call.plain) {
        call.output_key = new_key ?: call.key ?: backing_key;
    }
    call.store = cp_store_open(store, call.key, errp);
    return call.store && (call.follow ? cmd_follow : command->run)(&call, errp);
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

/* Takes @err, which may be NULL. */
static void print_result(Error *err)
{
    if (call.json && (err || !call.follow)) {
        print_json(call.json, err);
    }
    if (err) {
        complain("%s", error_get_pretty(err));
        error_free(err);
    }
}

void abandon(Error *err)
{
    bool ok = !err;

    print_result(err);
    /* No exit handler may take a library away from that thread. */
    _exit(flush_output(ok));
}

int main(int argc, char **argv)
{
    Error *err = NULL;
    bool ok;

    error_init(argv[0]);
    qemu_init_exec_dir(argv[0]);
    /* Let a limit on file sizes be an error like any other. */
    signal(SIGXFSZ, SIG_IGN);

    call.lists = g_ptr_array_new();
    call.exports = g_array_new(false, false, sizeof(Export));
    ok = run(parse(argc, argv), &err);
    print_result(err);
    cp_store_unref(call.store);
    finish(ok);
}
