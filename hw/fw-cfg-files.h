/*
 * The files of fw_cfg, by name.  Everything needs the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_HW_FW_CFG_FILES_H
#define CP_HW_FW_CFG_FILES_H

bool cp_fw_cfg_file_exists(const char *name);

/* For these, the file must exist.  The contents are not copied. */
const void *cp_fw_cfg_file_get(const char *name, size_t *size);
void cp_fw_cfg_file_set(const char *name, void *data, size_t size);
void cp_fw_cfg_file_remove(const char *name);

#endif
