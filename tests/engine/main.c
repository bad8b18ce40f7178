/*
 * Runs the tests of the engine and of what has no need of a VM around it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/main-loop.h"
#include "qemu/module.h"

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, G_TEST_OPTION_ISOLATE_DIRS, NULL);
    qemu_init_main_loop(&error_abort);
    module_call_init(MODULE_INIT_LIBQOS);
    return g_test_run();
}
