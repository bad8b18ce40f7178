/*
 * For programs that fill a store faster than a VM could
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef TESTS_BENCH_FAST_STORE_H
#define TESTS_BENCH_FAST_STORE_H

#include "cp/checkpoint/store/store.h"

CpStore *open_without_syncs(const char *path);
/* The CPU time of this thread. */
int64_t cpu_ns(void);

#endif
