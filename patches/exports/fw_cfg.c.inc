/*
 * Part of hw/nvram/fw_cfg.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "checkpoint/exports.h"

void *cp_fw_cfg_get(FWCfgState *s, uint16_t key, size_t *len)
{
    FWCfgEntry *e = &s->entries[0][key];

    *len = e->len;
    return e->select_cb || e->allow_write ? NULL : e->data;
}

void cp_fw_cfg_set(FWCfgState *s, uint16_t key, void *data, size_t len)
{
    fw_cfg_modify_bytes_read(s, key, data, len);
}
