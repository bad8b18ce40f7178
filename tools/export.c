/*
 * qemu-cp export
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/block/journal.h"
#include "qemu/cutils.h"
#include "export.h"
#include "image.h"
#include "output.h"

static const char *const kind_names[] = {
    [EXPORT_RAM] = "ram",
    [EXPORT_CORE] = "core",
    [EXPORT_DISK] = "disk",
};

typedef struct DiskDump {
    OutFile *out;
    uint64_t size;
} DiskDump;

static bool put_block(void *opaque, uint64_t block, uint64_t count, CpRef ref,
                      const void *data, Error **errp)
{
    uint64_t at = block * CP_BLOCK_SIZE;
    DiskDump *dump = opaque;

    show_progress("Writing a disk", at, dump->size);
    return !data || buffer_is_zero(data, CP_BLOCK_SIZE) ||
           outfile_write(dump->out, at, data,
                         MIN(CP_BLOCK_SIZE, dump->size - at), errp);
}

static bool wants_raw(const Call *call)
{
    return !g_strcmp0(call->format, "raw");
}

static bool export_disk(const Call *call, const Disk *disk,
                        const OverlayViews *overlay, OutFile *out, Error **errp)
{
    ERRP_GUARD();
    DiskDump dump = { out, disk->root.size };

    if (overlay->now && wants_raw(call) && overlay_has_snapshots(overlay)) {
        error_setg(errp, "Overlay '%s' has snapshots, which a raw image cannot "
                   "hold; export it as qcow2, and use qemu-img convert on that",
                   call->overlay);
        return false;
    }
    if (overlay->now && !overlay_put_on(overlay, disk, errp)) {
        return false;
    }
    out->image = image_create(out->temp, call->format ?: "qcow2", dump.size,
                              call->output_key, errp);
    if (!out->image) {
        error_prepend(errp, "Cannot write '%s': ", out->name);
        return false;
    }
    if (overlay->now) {
        /* Its VM may have been killed in the middle of a rollback. */
        return flatten_overlay(overlay, out, errp) &&
               cp_journal_finish(out->image, disk->name, errp);
    }
    return disk_read_changes(disk, (CpMapRoot) { dump.size, CP_REF_ZERO },
                             put_block, &dump, errp);
}

/* Nothing that was encrypted may end up in the clear unasked. */
static bool check_secrecy(Call *call, const Export *export, const OutFile *out,
                          Error **errp)
{
    if (export->drive && call->output_key && wants_raw(call)) {
        error_setg(errp, "--format raw cannot encrypt '%s'; add --plain to "
                   "write the disk in the clear", out->name);
        return false;
    }
    if (call->plain || (export->drive && call->output_key)) {
        return true;
    }
    if (cp_store_is_encrypted(call->store)) {
        error_setg(errp, "--%s cannot encrypt '%s'; add --plain to write the "
                   "guest's memory in the clear", kind_names[export->kind],
                   out->name);
        return false;
    }
    if (image_is_encrypted(out->path)) {
        error_setg(errp, "'%s' is an encrypted image; %sadd --plain to put a "
                   "file in the clear in its place", out->name,
                   export->drive && !wants_raw(call)
                   ? "give its passphrase as --key-file, or " : "");
        return false;
    }
    return true;
}

static bool create_files(Call *call, const Guest *guest, GPtrArray *files,
                         Error **errp)
{
    for (unsigned i = 0; i < call->exports->len; i++) {
        const Export *export = &g_array_index(call->exports, Export, i);
        OutFile *out;

        if (export->drive && !cp_find_drive(guest->manifest, guest->machine,
                                            export->drive, errp)) {
            return false;
        }
        out = outfile_new(export->path, errp);
        if (!out) {
            return false;
        }
        g_ptr_array_add(files, out);
        if (!export_check(out, call->store, errp) ||
            !check_secrecy(call, export, out, errp) ||
            !outfile_create(out, errp)) {
            return false;
        }
        for (unsigned j = 0; j < i; j++) {
            if (g_str_equal(((OutFile *)files->pdata[j])->path, out->path)) {
                g_ptr_array_set_size(files, 0);
                wrong_call("'%s' is named twice; give each export a file of "
                           "its own", export->path);
            }
        }
    }
    return true;
}

static bool write_file(Call *call, const Guest *guest, const Export *export,
                       const OverlayViews *overlay, OutFile *out, Error **errp)
{
    Disk disk;

    switch (export->kind) {
    case EXPORT_RAM:
        return export_ram(guest, out, errp);
    case EXPORT_CORE:
        return export_core(guest, call->paging, out, errp);
    case EXPORT_DISK:
        disk = disk_of(guest, export->drive);
        return export_disk(call, &disk, overlay, out, errp);
    }
    g_assert_not_reached();
}

static void report(Call *call, int64_t id)
{
    JSONWriter *json = call->json;

    if (json) {
        json_writer_start_object(json, NULL);
        json_writer_int64(json, "id", id);
        json_writer_start_array(json, "files");
    }
    FOR_EACH_ELEMENT(const Export, export, call->exports) {
        if (!json) {
            say("Wrote %s from %scheckpoint %" PRId64, export->path,
                call->overlay ? "the overlay on " : "", id);
            continue;
        }
        json_writer_start_object(json, NULL);
        json_writer_str(json, "kind", kind_names[export->kind]);
        if (export->drive) {
            json_writer_str(json, "name", export->drive);
        }
        json_writer_str(json, "file", export->path);
        json_writer_end_object(json);
    }
    if (json) {
        json_writer_end_array(json);
        json_writer_end_object(json);
    }
}

static void check_format(const Call *call)
{
    if (!wants_raw(call) && !g_str_equal(call->format, "qcow2")) {
        wrong_call("--format takes qcow2 or raw, not '%s'", call->format);
    }
    FOR_EACH_ELEMENT(const Export, export, call->exports) {
        if (export->drive) {
            return;
        }
    }
    wrong_call("--format goes with --disk");
}

bool cmd_export(Call *call, Error **errp)
{
    OverlayViews overlay = {};
    g_autoptr(CpManifest) manifest = call->overlay
        ? overlay_open(call, &overlay, errp)
        : select_one(call, call->args[0], errp);
    g_auto(Guest) guest = { call->store, manifest };
    g_autoptr(GPtrArray) files =
        g_ptr_array_new_with_free_func((GDestroyNotify)outfile_free);

    if (call->format) {
        check_format(call);
    }
    if (!manifest || !guest_describe(&guest, errp) ||
        !create_files(call, &guest, files, errp)) {
        return false;
    }
    for (unsigned i = 0; i < files->len; i++) {
        if (!write_file(call, &guest, &g_array_index(call->exports, Export, i),
                        &overlay, files->pdata[i], errp) ||
            !outfile_finish(files->pdata[i], errp)) {
            return false;
        }
    }
    /* Rename none until all are whole, or a failure would mix old and new. */
    FOR_EACH_POINTER(OutFile, out, files) {
        if (!outfile_commit(out, errp)) {
            return false;
        }
    }
    report(call, manifest->id);
    return true;
}
