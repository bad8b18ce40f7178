/*
 * Keeping a copy of the console, wherever the command line has sent it
 *
 * -chardev has logfile= for that, but -serial and -nographic have not.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "chardev/char.h"
#include "checkpoint/hmp.h"
#include "monitor/hmp.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-checkpoint.h"
#include "qemu/lockable.h"
#include "qobject/qdict.h"
#include "system/system.h"

void qmp_log_cp_console(const char *file, Error **errp)
{
    Chardev *console = serial_hd(0);

    if (!console) {
        error_set(errp, ERROR_CLASS_DEVICE_NOT_FOUND,
                  "The VM has no serial port; add one with -serial");
    } else if (console->logfd >= 0) {
        error_setg(errp, "The console has a log already");
    } else {
        QEMU_LOCK_GUARD(&console->chr_write_lock);
        console->logfd = qemu_create(file, O_WRONLY | O_APPEND, 0600, errp);
    }
}

void hmp_log_cp_console(Monitor *mon, const QDict *qdict)
{
    Error *err = NULL;

    qmp_log_cp_console(qdict_get_str(qdict, "file"), &err);
    hmp_handle_error(mon, err);
}
