/*
 * Runs the store's tests, which register themselves
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sanitizer/asan_interface.h>
#include "qemu/module.h"

/* No test's store is large, so a large allocation trusted a wrong length. */
const char *__asan_default_options(void)
{
    return "max_allocation_size_mb=64:quarantine_size_mb=32";
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, G_TEST_OPTION_ISOLATE_DIRS, NULL);
    module_call_init(MODULE_INIT_LIBQOS);
    return g_test_run();
}
