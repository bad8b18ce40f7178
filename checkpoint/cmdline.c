/*
 * The -load-cp option
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block.h"
#include "checkpoint/engine.h"
#include "checkpoint/hooks.h"
#include "qapi/error.h"
#include "qapi/qapi-visit-checkpoint.h"
#include "qapi/qobject-input-visitor.h"
#include "qemu/config-file.h"
#include "qemu/option.h"

static CpLoadOptions *options;

void cp_cmdline_parse(const char *arg)
{
    Visitor *v = qobject_input_visitor_new_str(arg, "store", &error_fatal);

    qapi_free_CpLoadOptions(options);
    visit_type_CpLoadOptions(v, NULL, &options, &error_fatal);
    visit_free(v);
}

static int share_drive(void *opaque, QemuOpts *opts, Error **errp)
{
    bool has_image = *(qemu_opt_get(opts, "file") ?: "") ||
                     qemu_opt_get(opts, "file.filename");
    bool read_only = !g_strcmp0(qemu_opt_get(opts, "media"), "cdrom");

    /* -drive has no schema yet, so its values are still text. */
    for (const char *const *key = (const char *[]) {
             "readonly", BDRV_OPT_READ_ONLY, "snapshot", NULL
         }; *key; key++) {
        bool on = false;

        qapi_bool_parse(*key, qemu_opt_get(opts, *key) ?: "off", &on, NULL);
        read_only |= on;
    }
    if (has_image && !read_only) {
        qemu_opt_set(opts, "snapshot", "on", &error_abort);
        qemu_opt_set(opts, BDRV_OPT_FORCE_SHARE, "on", &error_abort);
    }
    return 0;
}

/*
 * The load replaces every writable image, so there is no need to lock it, and
 * the VM that is being checkpointed may well be writing to it.
 */
void cp_cmdline_share_drives(void)
{
    if (options) {
        qemu_opts_foreach(qemu_find_opts("drive"), share_drive, NULL, NULL);
    }
}

void cp_cmdline_load(void)
{
    CpRequest req = { .type = CP_REQUEST_LOAD, .load = options };

    if (options) {
        cp_submit_and_block(&req);
        error_propagate(&error_fatal, req.err);
        g_clear_pointer(&options, qapi_free_CpLoadOptions);
    }
}
