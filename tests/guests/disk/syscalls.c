/*
 * syscalls THOUSANDS: that many of the cheapest system calls
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include "workload.h"
#include <sys/syscall.h>

int main(int argc, char **argv)
{
    uint64_t calls = size_argument(argc, argv) * 1000, sum = 0;
    long pid = getpid();

    for (uint64_t i = 0; i < calls; i++) {
        CHECK(syscall(SYS_getpid) == pid);
        sum = mix(sum, i);
    }
    return print_sum(sum);
}
