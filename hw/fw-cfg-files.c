/*
 * The files that fw_cfg offers to the firmware: option ROMs, SMBIOS, e820
 *
 * Migration leaves out those that are not in RAM.  A machine that is rebuilt
 * from a store has only placeholders for them.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/exports.h"
#include "cp/checkpoint/engine/capture.h"
#include "cp/checkpoint/engine/load.h"
#include "exec/cpu-common.h"
#include "cp/checkpoint/ram/common.h"
#include "hw/nvram/fw_cfg.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "fw-cfg-files.h"

#define FILES_MAP "boot/files"
#define FILES_TYPE G_VARIANT_TYPE("a(say)")

/* Name -> the GVariant that fw_cfg points into since a load */
static GHashTable *loaded_files;

static int file_count(FWCfgState *fw_cfg)
{
    return fw_cfg && fw_cfg->files ? be32_to_cpu(fw_cfg->files->count) : 0;
}

static int find_file(FWCfgState *fw_cfg, const char *name)
{
    for (int i = 0; i < file_count(fw_cfg); i++) {
        if (g_str_equal(fw_cfg->files->f[i].name, name)) {
            return i;
        }
    }
    return -1;
}

/* Finding it takes as long as a small rollback. */
static FWCfgState *the_fw_cfg(void)
{
    static FWCfgState *fw_cfg;

    fw_cfg = fw_cfg ?: fw_cfg_find();
    return fw_cfg;
}

bool cp_fw_cfg_file_exists(const char *name)
{
    return find_file(the_fw_cfg(), name) >= 0;
}

const void *cp_fw_cfg_file_get(const char *name, size_t *size)
{
    int index = find_file(the_fw_cfg(), name);

    return cp_fw_cfg_get(the_fw_cfg(), FW_CFG_FILE_FIRST + index, size);
}

void cp_fw_cfg_file_set(const char *name, void *data, size_t size)
{
    int index = find_file(the_fw_cfg(), name);

    the_fw_cfg()->files->f[index].size = cpu_to_be32(size);
    cp_fw_cfg_set(the_fw_cfg(), FW_CFG_FILE_FIRST + index, data, size);
}

void cp_fw_cfg_file_remove(const char *name)
{
    cp_fw_cfg_remove(the_fw_cfg(), find_file(the_fw_cfg(), name));
}

/* NULL if the file is in RAM, or if a device or a reset regenerates it. */
static const void *plain_file(FWCfgState *fw_cfg, int index, size_t *size)
{
    const char *name = fw_cfg->files->f[index].name;
    void *data = cp_fw_cfg_get(fw_cfg, FW_CFG_FILE_FIRST + index, size);

    return !data || qemu_ram_addr_from_host(data) != RAM_ADDR_INVALID ||
           g_str_equal(name, "bootorder") || g_str_equal(name, "bios-geometry")
           ? NULL : data;
}

static GBytes *encode_files(FWCfgState *fw_cfg)
{
    g_autoptr(GVariant) files = NULL;
    GVariantBuilder builder;

    g_variant_builder_init(&builder, FILES_TYPE);
    for (int i = 0; i < file_count(fw_cfg); i++) {
        const char *name = fw_cfg->files->f[i].name;
        size_t size;
        const void *data = plain_file(fw_cfg, i, &size);

        if (data && g_utf8_validate(name, -1, NULL)) {
            g_variant_builder_add(&builder, "(s@ay)", name,
                g_variant_new_fixed_array(G_VARIANT_TYPE_BYTE, data, size, 1));
        }
    }
    files = g_variant_ref_sink(g_variant_builder_end(&builder));
    return g_variant_get_data_as_bytes(files);
}

static void *files_prepare(CpCapture *cap, Error **errp)
{
    if (cap->continuous) {
        cp_writer_map(cap->writer, FILES_MAP,
                      *cp_manifest_map(cap->base, FILES_MAP, &error_abort));
    } else {
        cp_capture_put_blob(cap, FILES_MAP, encode_files(the_fw_cfg()));
    }
    return cap;
}

const CpCaptureOps cp_capture_fw_cfg_files = { .prepare = files_prepare };

static void *files_check(CpLoad *load, Error **errp)
{
    g_autoptr(GBytes) data = cp_load_unchanged(load, FILES_MAP)
        ? g_bytes_new(NULL, 0)
        : cp_common_blob(load, FILES_MAP, UINT32_MAX - 1, errp);

    return data ? g_variant_ref_sink(g_variant_new_from_bytes(FILES_TYPE, data,
                                                              false))
                : NULL;
}

/* A file from -fw_cfg is not replaced, so each loaded VM can get its own. */
static bool is_users_own(const char *name)
{
    return g_str_has_prefix(name, "opt/") &&
           !(loaded_files && g_hash_table_contains(loaded_files, name));
}

static bool needs_file(FWCfgState *fw_cfg, const char *name, const void *data,
                       size_t size)
{
    int index = find_file(fw_cfg, name);
    const void *ours;
    size_t our_size;

    if (index < 0) {
        return size && strlen(name) < FW_CFG_MAX_FILE_PATH &&
               file_count(fw_cfg) < fw_cfg->file_slots &&
               !g_str_has_prefix(name, "etc/acpi/");
    }
    ours = plain_file(fw_cfg, index, &our_size);
    return ours && size && !is_users_own(name) &&
           (size != our_size || memcmp(ours, data, size));
}

static void put_file(FWCfgState *fw_cfg, const char *name, GVariant *content)
{
    size_t size;
    const void *data = g_variant_get_fixed_array(content, &size, 1);

    if (!needs_file(fw_cfg, name, data, size)) {
        return;
    }
    if (!loaded_files) {
        loaded_files = g_hash_table_new_full(g_str_hash, g_str_equal, g_free,
                                             (GDestroyNotify)g_variant_unref);
    }
    fw_cfg_modify_file(fw_cfg, name, (void *)data, size);
    g_hash_table_insert(loaded_files, g_strdup(name), g_variant_ref(content));
}

/* The files go in only after the commit, so none has to be taken out again. */
static void files_end(void *opaque, bool loaded)
{
    g_autoptr(GVariant) files = opaque;
    FWCfgState *fw_cfg = the_fw_cfg();
    GVariant *content;
    GVariantIter iter;
    const char *name;

    g_variant_iter_init(&iter, files);
    while (loaded && file_count(fw_cfg) &&
           g_variant_iter_loop(&iter, "(&s@ay)", &name, &content)) {
        put_file(fw_cfg, name, content);
    }
}

const CpLoadOps cp_load_fw_cfg_files = {
    .check = files_check,
    .end = files_end,
};
