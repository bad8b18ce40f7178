/*
 * The functions for KVM, which takes no checkpoints of these machines
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "virt.h"

void cp_kvm_mark_clocks(void)
{
}

void cp_kvm_rewind_clocks(void)
{
}

int64_t cp_kvm_fault_ns(void)
{
    return 1;
}

CpShadows cp_shadow_survey(void)
{
    return CP_SHADOWS_NONE;
}

bool cp_shadow_outdated(const void *before, const void *after, size_t size)
{
    return false;
}

bool cp_shadow_drop(Error **errp)
{
    return true;
}

void cp_breakpoints_lift(void)
{
}

void cp_breakpoints_plant(bool loaded)
{
}
