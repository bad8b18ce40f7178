/*
 * What the "virt" machines of Arm and RISC-V share.  Both run only under TCG.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_TARGET_VIRT_VIRT_H
#define CP_TARGET_VIRT_VIRT_H

#include "cp/target/internal.h"

/* For cp_target_check().  @usual_cpu is the one to suggest. */
bool cp_virt_check(bool is_virt, bool cpu_has_64_bits, const char *usual_cpu,
                   Error **errp);

#endif
