/*
 * Running a loop whose page the scan has refused
 *
 * In a static program, main() shares its page with the C library's CPUID.  So
 * the code that direct jumps can reach from one place is copied, and run at an
 * address that the guest does not use; the guest still reads the original.
 * Calls, returns and all else that could read or leave that address trap.
 *
 * Nothing here needs a running QEMU, and any bytes may be passed.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_NATIVE_LOOP_H
#define CP_NATIVE_LOOP_H

#include "scan.h"

/*
 * Make @copy, to be run from the offset @entry at an address that is @shift
 * below that of @page.  False if that cannot be done, or would trap at once.
 *
 * Instructions keep their offsets.  A branch out of the page leads to its own
 * offset in the page before the copy, where there must be nothing.
 */
bool cp_copy_loop(const CpIsa *isa, const uint8_t *page, int entry,
                  int64_t shift, uint8_t *copy);

#endif
