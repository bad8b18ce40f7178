/*
 * Part of hw/ide/ahci.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "checkpoint/hooks.h"

/* The command list and the FIS area stay mapped, so writes are not logged. */
static int cp_ahci_pre_save(void *opaque)
{
    AHCIDevice *ad = opaque;

    cp_ram_mark_host(ad->lst, 1024);
    cp_ram_mark_host(ad->res_fis, 256);
    return 0;
}
