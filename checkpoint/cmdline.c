/*
 * The -load-cp option
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/disks.h"
#include "checkpoint/engine.h"
#include "checkpoint/hooks.h"
#include "qapi/error.h"
#include "qapi/qapi-visit-checkpoint.h"
#include "qapi/qobject-input-visitor.h"

static CpLoadOptions *options;

void cp_cmdline_parse(const char *arg)
{
    Visitor *v = qobject_input_visitor_new_str(arg, "store", &error_fatal);

    qapi_free_CpLoadOptions(options);
    visit_type_CpLoadOptions(v, NULL, &options, &error_fatal);
    visit_free(v);
}

bool cp_cmdline_loading(void)
{
    return options;
}

void cp_cmdline_share_blockdev(BlockdevOptions *blockdev)
{
    if (options) {
        cp_share_blockdev(blockdev);
    }
}

void cp_cmdline_share_drives(void)
{
    if (options) {
        cp_share_drives(&error_fatal);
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
