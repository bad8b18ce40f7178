/*
 * Network file systems that are mounted so that locks stay on this host
 *
 * Every lock then succeeds, and no other host learns of it.  Only the mount's
 * options show that.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sys/sysmacros.h>
#include "fs.h"

/* For NFS, Lustre and SMB.  local_lock=flock leaves fcntl()'s locks alone. */
static const char *const local_options[] = {
    "nolock", "local_lock=all", "local_lock=posix", "localflock", "nobrl",
};

const char *cp_mount_local_locks(dev_t device)
{
    g_autofree char *number = g_strdup_printf("%u:%u", major(device),
                                              minor(device));
    g_autofree char *table = NULL;
    g_auto(GStrv) lines = NULL;

    if (!g_file_get_contents("/proc/self/mountinfo", &table, NULL, NULL)) {
        return NULL;
    }
    lines = g_strsplit(table, "\n", -1);
    for (char **line = lines; *line; line++) {
        /* The third field is the device, and the last has its options. */
        g_auto(GStrv) fields = g_strsplit(*line, " ", 4);
        g_auto(GStrv) options = NULL;

        if (g_strv_length(fields) < 4 || !g_str_equal(fields[2], number)) {
            continue;
        }
        options = g_strsplit(strrchr(*line, ' ') + 1, ",", -1);
        for (int i = 0; i < ARRAY_SIZE(local_options); i++) {
            if (g_strv_contains((const char **)options, local_options[i])) {
                return local_options[i];
            }
        }
    }
    return NULL;
}
