/*
 * qemu-cp-guest: libqemucp for shell scripts
 *
 * SPDX-License-Identifier: MIT
 */

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include "qemucp.h"

static const char usage[] =
    "Usage: qemu-cp-guest COMMAND\n"
    "\n"
    "  checkpoint [LABEL]  take one, and print 'taken'; or 'resumed' after a\n"
    "                      load\n"
    "  rollback [LABEL]    go back, by default to the last taken or loaded\n"
    "  heartbeat MS        count as hung unless the next comes within MS;\n"
    "                      0 ends that\n"
    "  mark PROGRAM ARGS   run it as what 'qemu-lab simulate --only program'\n"
    "                      counts, with all that it starts\n"
    "  shared              copy the host's buffer to the output\n"
    "\n"
    "It needs root, and QEMU's -device checkpoint-port.\n"
    "The exit status is 0 for good, 1 for failed, and 2 for a wrong call.\n";

static const char *explain(int error)
{
    switch (error) {
    case ENODEV:
        return "no port in /sys; start QEMU with -device checkpoint-port";
    case ENXIO:
        return "the port has no buffer; give it one with memdev=";
    case EACCES:
        return "only root may use the port";
    case ENOTCONN:
        return "checkpointing is off; use start-cp on the host";
    case EINVAL:
        return "a label is 1 to 255 bytes of UTF-8, and not all digits";
    case ENOENT:
        return "there is no such checkpoint";
    case ENOSPC:
        return "the guest has used as many labels as it may";
    case EIO:
        return "the host has failed; QEMU's -d guest_errors says why";
    default:
        return strerror(error);
    }
}

static int heartbeat(const char *text)
{
    long long ms;
    char more;

    if (sscanf(text, "%10lld%c", &ms, &more) != 1 || ms < 0 || ms > UINT_MAX) {
        fprintf(stderr, "qemu-cp-guest: '%s' is no number of milliseconds\n",
                text);
        exit(2);
    }
    return qemucp_heartbeat(ms);
}

static int copy_shared(void)
{
    size_t len;
    const void *buffer = qemucp_shared(&len);

    return buffer && fwrite(buffer, len, 1, stdout) == 1 ? 0 : -1;
}

static int run_marked(char **argv)
{
    if (qemucp_mark() < 0) {
        perror(geteuid() ? "qemu-cp-guest: only root can mark a program"
                         : "qemu-cp-guest: this kernel or CPU allows no mark");
    } else {
        execvp(argv[0], argv);
        fprintf(stderr, "qemu-cp-guest: cannot run '%s': %s\n", argv[0],
                strerror(errno));
    }
    return 1;
}

int main(int argc, char **argv)
{
    const char *command = argc == 2 || argc == 3 ? argv[1] : "";
    int ret;

    if (argc > 2 && !strcmp(argv[1], "mark") && argv[2][0] != '-') {
        return run_marked(argv + 2);
    }
    if (argc > 1 && (!strcmp(argv[argc - 1], "--help") ||
                     !strcmp(argv[argc - 1], "-h"))) {
        ret = fputs(usage, stdout);
    } else if (!strcmp(command, "checkpoint")) {
        ret = qemucp_checkpoint(argv[2]);
        ret = ret < 0 ? ret : puts(ret ? "resumed" : "taken");
    } else if (!strcmp(command, "rollback")) {
        ret = qemucp_rollback(argv[2]);
    } else if (!strcmp(command, "heartbeat") && argc == 3) {
        ret = heartbeat(argv[2]);
    } else if (!strcmp(command, "shared") && argc == 2) {
        ret = copy_shared();
    } else {
        fputs(usage, stderr);
        return 2;
    }
    if (ret < 0) {
        fprintf(stderr, "qemu-cp-guest: %s\n", explain(errno));
    }
    return ret < 0;
}
