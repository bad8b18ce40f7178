/*
 * Regions that are split, too late, or left behind; each check prints its name
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include <assert.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#include "qemucp.h"

#define SIZE (64 << 20)

static void check(const char *name, int ok)
{
    printf("%s: %s\n", name, ok ? "ok" : "WRONG");
}

static int all(const char *at, size_t size, char value)
{
    return at[0] == value && !memcmp(at, at + 1, size - 1);
}

/* Checkpoint with ones in it, and roll back from twos. */
static void there_and_back(char *buffer, size_t size, int persist_late)
{
    memset(buffer, 1, size);
    if (qemucp_checkpoint("regions") == 0) {
        assert(!persist_late || qemucp_persist(buffer, size) == 0);
        memset(buffer, 2, size);
        qemucp_rollback(NULL);
        abort();
    }
}

int main(void)
{
    char *buffer = malloc(SIZE);
    pid_t child;

    assert(qemucp_exclude(buffer + 10, 50000) == 0);
    assert(qemucp_include(buffer + 9000, 10000) == 0);
    assert(qemucp_persist(buffer + 50010, 20000) == 0);
    there_and_back(buffer, 100000, 0);
    check("to the byte", all(buffer, 10, 1) && all(buffer + 10, 8990, 0) &&
          all(buffer + 9000, 10000, 1) && all(buffer + 19000, 31010, 0) &&
          all(buffer + 50010, 20000, 2) && all(buffer + 70010, 29990, 1));

    if (qemucp_checkpoint(NULL) == 0) {
        qemucp_rollback(NULL);
    }
    check("persistent memory is saved", all(buffer + 50010, 20000, 2));

    assert(qemucp_include(buffer, SIZE) == 0);
    there_and_back(buffer, 100000, 1);
    check("persistent too late", all(buffer, 100000, 1));

    child = fork();
    if (!child) {
        assert(qemucp_exclude(buffer, SIZE) == 0);
        raise(SIGKILL);
    }
    waitpid(child, NULL, 0);
    system("while pidof qemucp-keeper | grep -q ' '; do sleep 0.1; done");
    buffer = malloc(2 * SIZE);
    there_and_back(buffer, 2 * SIZE, 0);
    check("pages of the killed", all(buffer, 2 * SIZE, 1));

    assert(qemucp_exclude(buffer, SIZE) == 0);
    system("echo 1 >/proc/sys/vm/compact_memory");
    there_and_back(buffer, 2 * SIZE, 0);
    check("compaction", all(buffer, SIZE, 0) && all(buffer + SIZE, SIZE, 1));

    check("unmapped", qemucp_exclude(NULL, 4096) < 0 && errno == EFAULT);
    check("nothing to pop", qemucp_pop_callbacks() < 0 && errno == ENOENT);
    return 0;
}
