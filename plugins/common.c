/*
 * What our plugins share: options and output
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>
#include "common.h"

QEMU_PLUGIN_EXPORT int qemu_plugin_version = QEMU_PLUGIN_VERSION;

static bool parse_number(const char *text, uint64_t *value)
{
    static const char units[] = "KMG";
    size_t digits = strspn(text, "0123456789");
    g_autofree char *number = g_strndup(text, digits);
    const char *unit = strchr(units, g_ascii_toupper(text[digits]));
    int shift = unit && *unit ? 10 * (unit - units + 1) : 0;

    if (!unit || (*unit && text[digits + 1]) ||
        !g_ascii_string_to_unsigned(number, 10, 0, UINT64_MAX >> shift, value,
                                    NULL)) {
        return false;
    }
    *value <<= shift;
    return true;
}

static bool parse_option(const char *arg, Number *options, int count)
{
    for (int i = 0; i < count; i++) {
        size_t length = strlen(options[i].name);

        if (g_str_has_prefix(arg, options[i].name) && arg[length] == '=') {
            return parse_number(arg + length + 1, &options[i].value);
        }
    }
    return false;
}

bool parse_options(const char *plugin, int argc, char **argv, Number *options,
                   int count)
{
    for (int i = 0; i < argc; i++) {
        if (!parse_option(argv[i], options, count)) {
            fprintf(stderr, "Plugin %s does not understand '%s'; it takes%s",
                    plugin, argv[i], count ? "" : " no options");
            for (int k = 0; k < count; k++) {
                fprintf(stderr, " %s=NUMBER", options[k].name);
            }
            fputs(count ? ", where NUMBER may end in K, M or G\n" : "\n",
                  stderr);
            return false;
        }
    }
    return true;
}

bool require_host(const char *plugin)
{
    if (!qemu_cp_plugin.host) {
        fprintf(stderr, "Plugin %s would count wrongly in this QEMU; use the "
                "one that it came with\n", plugin);
    }
    return qemu_cp_plugin.host;
}

static void finish(qemu_plugin_id_t id, void *unused)
{
    qemu_cp_plugin_report(false);
}

void report_at_exit(qemu_plugin_id_t id)
{
    qemu_plugin_register_atexit_cb(id, finish, NULL);
}

void fail_to_write(const char *name)
{
    fprintf(stderr, "Cannot write '%s': %s\n", name, g_strerror(errno));
    _exit(1);
}

FILE *create_file(const char *name)
{
    /* It reveals the guest's data, so only its owner may read it. */
    int fd = open(name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "w");

    if (!file) {
        fail_to_write(name);
    }
    return file;
}

void close_file(FILE *file, const char *name)
{
    if (ferror(file) || fclose(file)) {
        fail_to_write(name);
    }
}

bool is_branch(const struct qemu_plugin_insn *insn)
{
    uint8_t bytes[INSN_SIZE_MAX];
    size_t size = qemu_plugin_insn_data(insn, bytes, sizeof(bytes));

    return qemu_cp_plugin.host->is_branch(bytes, size);
}
