/*
 * The little that the scanner needs of QEMU's header of this name
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <assert.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/param.h>

#define ARRAY_SIZE(array) (sizeof(array) / sizeof(*(array)))
#define unlikely(x) __builtin_expect(!!(x), 0)
