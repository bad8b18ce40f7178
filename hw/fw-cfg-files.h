/*
 * The files of fw_cfg, by name.  Everything needs the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_HW_FW_CFG_FILES_H
#define CP_HW_FW_CFG_FILES_H

/* NULL if there is no such file, or if it is made on demand. */
const void *cp_fw_cfg_file_get(const char *name, size_t *size);
/* For these two, the file must exist.  @data is not copied. */
void cp_fw_cfg_file_set(const char *name, void *data, size_t size);
void cp_fw_cfg_file_remove(const char *name);

#endif
