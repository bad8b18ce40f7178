/*
 * Periodic checkpoints for a program that has us in LD_PRELOAD
 *
 * SPDX-License-Identifier: MIT
 */

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include "qemucp.h"

static int period_ms;

static void *take_periodically(void *unused)
{
    int reported = 0;

    /* Keep trying only after errors that the host may yet put right. */
    while (!reported || reported == ENOTCONN || reported == EIO) {
        poll(NULL, 0, period_ms);
        if (qemucp_checkpoint(NULL) < 0 && errno != reported) {
            reported = errno;
            perror("libqemucp: no checkpoint was taken");
        }
    }
    return NULL;
}

static void __attribute__((constructor)) init(void)
{
    const char *text = secure_getenv("QEMUCP_PERIOD");
    sigset_t all, old;
    pthread_t thread;
    char more;
    long ms;

    if (!text) {
        return;
    }
    if (sscanf(text, "%10ld%c", &ms, &more) != 1 || ms < 1 || ms > INT_MAX) {
        fprintf(stderr, "libqemucp: QEMUCP_PERIOD must be a number of "
                "milliseconds, not '%s'\n", text);
        return;
    }
    period_ms = ms;

    /* The thread inherits this mask, and so leaves signals to the program. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    if (pthread_create(&thread, NULL, take_periodically, NULL) == 0) {
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &old, NULL);
}
