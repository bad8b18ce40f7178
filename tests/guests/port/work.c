/*
 * work ROUNDS TIMEOUT: keep the kernel busy, with a heartbeat
 *
 * The data goes through a pipe, a file in memory and the disk.  The shared
 * buffer gets the round, and at last the checksum.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#define _GNU_SOURCE
#include <assert.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>
#include "qemucp.h"

#define BLOCKS 256

static uint64_t block[4096] __attribute__((aligned(4096)));

static void pass(int to, int from)
{
    assert(write(to, block, sizeof(block)) == sizeof(block));
    assert(read(from, block, sizeof(block)) == sizeof(block));
}

int main(int argc, char **argv)
{
    uint64_t *shared = qemucp_shared(NULL), sum = 0;
    int disk = open("/dev/vda", O_RDWR | O_DIRECT), ends[2];

    assert(argc == 3 && shared && disk >= 0 && pipe(ends) == 0);
    for (int round = 1; round <= atoi(argv[1]); round++) {
        off_t at = round % BLOCKS * sizeof(block);
        int to = open("/tmp/work", O_WRONLY | O_CREAT | O_TRUNC, 0600);
        int from = open("/tmp/work", O_RDONLY);

        assert(pread(disk, block, sizeof(block), at) == sizeof(block));
        pass(ends[1], ends[0]);
        pass(to, from);
        close(to);
        close(from);
        for (int i = 0; i < sizeof(block) / sizeof(*block); i++) {
            block[i] = sum = (sum << 5 | sum >> 59) * 3 + block[i] + round;
        }
        assert(pwrite(disk, block, sizeof(block), at) == sizeof(block));
        assert(qemucp_heartbeat(atoi(argv[2])) == 0);
        shared[0] = round;
    }
    shared[1] = sum;
    return qemucp_heartbeat(0);
}
