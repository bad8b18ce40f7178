/*
 * The -load-cp and -start-cp options
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "cp/block/disks.h"
#include "qapi/error.h"
#include "qapi/qapi-visit-checkpoint.h"
#include "qapi/qobject-input-visitor.h"
#include "qemu/error-report.h"
#include "qemu/option.h"
#include "words.h"

static CpStartOptions *start_options;

/*
 * As in HMP, one of @flags may stand alone, and a bare first word is the store.
 * QEMU's own implied key would end at a doubled comma, or at a URL's =.
 */
static Visitor *parse(const char *arg, const char *const *flags, Error **errp)
{
    g_autoptr(GString) text = g_string_new(*arg == '{' ? arg : "");

    for (const char *at = arg; *at && *arg != '{';) {
        g_autofree char *word = NULL;
        const char *end = get_opt_value(at, &word);
        bool flag = flags && g_strv_contains(flags, word);

        if (at == arg && !flag && !cp_word_has_key(word)) {
            if (flags && !cp_check_store_word(word, errp)) {
                return NULL;
            }
            g_string_append(text, "store=");
        }
        g_string_append_len(text, at, end - at);
        g_string_append_printf(text, "%s%.1s", flag ? "=on" : "", end);
        at = end + !!*end;
    }
    return qobject_input_visitor_new_str(text->str, NULL, errp);
}

void cp_cmdline_parse(const char *option, const char *arg)
{
    bool load = g_str_equal(option, "load-cp");
    Error *err = NULL;
    Visitor *v = parse(arg, load ? NULL : cp_start_flags, &err);

    if (v && load) {
        qapi_free_CpLoadOptions(cp_startup_load);
        visit_type_CpLoadOptions(v, NULL, &cp_startup_load, &err);
    } else if (v) {
        qapi_free_CpStartOptions(start_options);
        visit_type_CpStartOptions(v, NULL, &start_options, &err);
    }
    /* A URL may have a password, which QEMU's usual messages would repeat. */
    if (err && cp_has_url(arg)) {
        loc_set_none();
        error_report("The argument of -%s is malformed, and not shown as it "
                     "has a URL; see -help, and write a comma in the URL as "
                     "two", option);
        exit(1);
    }
    error_propagate(&error_fatal, err);
    visit_free(v);
}

static bool leaves_images_alone(void)
{
    return cp_startup_load && cp_startup_disk_mode() != CP_DISK_MODE_IMAGE;
}

void cp_cmdline_share_blockdev(BlockdevOptions *blockdev)
{
    if (leaves_images_alone()) {
        cp_share_blockdev(blockdev);
    }
}

void cp_cmdline_share_drives(void)
{
    if (leaves_images_alone()) {
        cp_share_drives(&error_fatal);
    }
}

/* -daemonize is about to change the working directory. */
static void make_absolute(char **store)
{
    if (*store && is_daemonized() && !cp_has_url(*store)) {
        g_autofree char *old = *store;

        *store = g_canonicalize_filename(old, NULL);
    }
}

void cp_cmdline_run(void)
{
    CpRequest load = { .serve = cp_serve_load, .options = cp_startup_load };
    CpRequest start = { .serve = cp_serve_start, .options = start_options };

    if (cp_startup_load) {
        make_absolute(&cp_startup_load->store);
        cp_submit_and_block(&load);
        error_propagate(&error_fatal, load.err);
        g_clear_pointer(&cp_startup_load, qapi_free_CpLoadOptions);
        cp_share_done();
    }
    if (start_options) {
        make_absolute(&start_options->store);
        cp_submit_and_block(&start);
        if (start.err) {
            error_propagate_prepend(&error_fatal, start.err, "-start-cp: ");
        }
        g_clear_pointer(&start_options, qapi_free_CpStartOptions);
    }
}
