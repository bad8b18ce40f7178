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

void cp_fw_cfg_remove(FWCfgState *s, int index)
{
    FWCfgEntry *entries = &s->entries[0][FW_CFG_FILE_FIRST];
    int last = be32_to_cpu(s->files->count) - 1;

    for (int i = index; i < last; i++) {
        s->files->f[i] = s->files->f[i + 1];
        s->files->f[i].select = cpu_to_be16(FW_CFG_FILE_FIRST + i);
        entries[i] = entries[i + 1];
        s->entry_order[i] = s->entry_order[i + 1];
    }
    s->files->f[last] = (FWCfgFile) {};
    entries[last] = (FWCfgEntry) {};
    s->files->count = cpu_to_be32(last);
}
