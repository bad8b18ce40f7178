/*
 * Device state in and out
 *
 * Each section has the bytes that migration would send for it.  The list of
 * sections is kept apart from them, so that a load can compare machines before
 * it touches anything, and can name the device that fails.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/exports.h"
#include "checkpoint/hooks.h"
#include "cp/checkpoint/engine/capture.h"
#include "cp/checkpoint/engine/load.h"
#include "cp/target/target.h"
#include "hw/virtio/virtio.h"
#include "io/channel-buffer.h"
#include "migration/migration.h"
#include "migration/qemu-file.h"
#include "migration/savevm.h"
#include "qapi/error.h"
#include "system/cpus.h"
#include "trace/trace-cp.h"
#include "devices.h"

#define DEVICE_STATE_MAX (4 * GiB)
#define USUAL_SECTIONS 64

static const char *const left_out[] = {
    /* What we save by other means: RAM, disks and vmstate_cp_clock */
    "ram", "dirty-bitmap", "checkpoint", "timer", "kvmclock", "cp-clock",
    /* Each -audiodev has one, with nothing in it. */
    "audio",
    NULL
};

/* These migrate, but their disk or files are with another process. */
static const char *const outside_storage[] = {
    "vhost-user-blk", "vhost-scsi-common", "vhost-user-fs-device", NULL
};

bool cp_section_loading;

static MigrationState *migration;

/* Making one takes longer than a section does, so they are used again. */
typedef struct Stream {
    QIOChannelBuffer *buffer;
    QEMUFile *file;
} Stream;

static Stream input, output;

/* Make @stream empty, with no error. */
static QEMUFile *stream_begin(Stream *stream)
{
    if (stream->file && qemu_file_get_error(stream->file)) {
        g_clear_pointer(&stream->file, qemu_fclose);
        g_clear_pointer(&stream->buffer, object_unref);
    }
    if (!stream->file) {
        stream->buffer = qio_channel_buffer_new(0);
        stream->file = stream == &input
                       ? qemu_file_new_input(QIO_CHANNEL(stream->buffer))
                       : qemu_file_new_output(QIO_CHANNEL(stream->buffer));
    }
    qemu_set_offset(stream->file, 0, SEEK_SET);
    stream->buffer->usage = 0;
    return stream->file;
}

bool cp_section_is_optional(const char *name)
{
    return g_str_equal(name, "slirp");
}

static void add_section(const char *name, uint32_t instance, int version,
                        const VMStateDescription *vmsd,
                        const SaveVMHandlers *ops, void *opaque, void *array)
{
    Section section = { name, instance, version, vmsd, ops, opaque };

    if (!g_strv_contains(left_out, name)) {
        g_array_append_val(array, section);
    }
}

static void add_own(GArray *sections, const VMStateDescription *vmsd,
                    uint32_t instance, void *opaque)
{
    add_section(vmsd->name, instance, vmsd->version_id, vmsd, NULL, opaque,
                sections);
}

GArray *cp_sections_list(void)
{
    GArray *sections = g_array_sized_new(false, false, sizeof(Section),
                                         USUAL_SECTIONS);
    CPUState *cpu;

    add_own(sections, &vmstate_cp_clock, 0, cp_clock_opaque);
    cp_savevm_foreach(add_section, sections);
    CPU_FOREACH(cpu) {
        add_own(sections, &vmstate_cp_cpu, cpu->cpu_index, cpu);
    }
    return sections;
}

static Section *find_section(GArray *sections, const CpSection *wanted)
{
    FOR_EACH_ELEMENT(Section, s, sections) {
        if (s->instance == wanted->instance &&
            g_str_equal(s->name, wanted->name)) {
            return s;
        }
    }
    return NULL;
}

bool cp_section_is_virtio(const Section *s)
{
    return s->vmsd && s->vmsd->fields &&
           s->vmsd->fields[0].info == &virtio_vmstate_info;
}

/* Can all of this VM's devices be saved in one go? */
static bool devices_check_vm(Error **errp)
{
    g_autoptr(GArray) sections = cp_sections_list();

    /* On exit, QEMU drops its reference before our closing checkpoint. */
    if (!migration) {
        migration = migrate_get_current();
        object_ref(migration);
    }
    if (!cp_blockers_check(errp)) {
        return false;
    }
    FOR_EACH_ELEMENT(Section, s, sections) {
        if (s->ops && s->ops->save_setup) {
            error_setg(errp, "This VM cannot be checkpointed: device '%s' can "
                       "be saved only by a migration; start without it",
                       s->name);
            return false;
        }
        if (cp_section_is_virtio(s) &&
            cp_device_is_one_of(s->opaque, outside_storage)) {
            error_setg(errp, "This VM cannot be checkpointed: QEMU cannot see "
                       "the storage of device '%s'; use -drive instead",
                       s->name);
            return false;
        }
    }
    return true;
}

const CpListener cp_devices_listener = { .check_vm = devices_check_vm };

static bool save_section(QEMUFile *f, const Section *s, Error **errp)
{
    ERRP_GUARD();

    if (s->vmsd ? !vmstate_section_needed(s->vmsd, s->opaque)
                : !s->ops->save_state) {
        return true;
    }
    if (!s->vmsd) {
        s->ops->save_state(f, s->opaque);
    } else if (vmstate_save_state_with_err(f, s->vmsd, s->opaque, NULL, errp)) {
        if (!*errp) {
            error_setg(errp, "it refused");
        }
        error_prepend(errp, "Cannot save device '%s': ", s->name);
        return false;
    }
    /* The loader peeks at one more byte, looking for a subsection. */
    qemu_put_byte(f, QEMU_VM_SECTION_FOOTER);
    return true;
}

bool cp_section_saves_as(const Section *s, const void *data, size_t size)
{
    QEMUFile *f = stream_begin(&output);

    return save_section(f, s, NULL) && qemu_fflush(f) == 0 &&
           output.buffer->usage == size &&
           !memcmp(output.buffer->data, data, size);
}

GBytes *cp_devices_save(CpSectionList **list, Error **errp)
{
    static size_t last_size;
    g_autoptr(GArray) sections = cp_sections_list();
    QEMUFile *f = stream_begin(&output);
    QIOChannelBuffer *buffer = output.buffer;
    GBytes *data = NULL;

    buffer->data = g_realloc(buffer->data, last_size);
    buffer->capacity = last_size;
    /* KVM queues some writes to devices, until the guest next reads there. */
    qemu_flush_coalesced_mmio_buffer();
    cp_cpu_finish_work();
    cpu_synchronize_all_states();
    vmstate_put_array = cp_devices_put_array;
    FOR_EACH_ELEMENT(Section, s, sections) {
        size_t start = buffer->usage;
        CpSection *saved;

        if (!save_section(f, s, errp)) {
            goto out;
        }
        if (qemu_fflush(f) < 0) {
            error_setg(errp, "Cannot save device '%s'", s->name);
            goto out;
        }
        saved = g_new(CpSection, 1);
        *saved = (CpSection) {
            .name = g_strdup(s->name),
            .instance = s->instance,
            .version = s->version,
            .size = buffer->usage - start,
        };
        QAPI_LIST_APPEND(list, saved);
    }
    last_size = buffer->usage;
    data = g_bytes_new_take(g_steal_pointer(&buffer->data), buffer->usage);
    buffer->capacity = 0;
out:
    vmstate_put_array = NULL;
    return data;
}

/* hw/vmgenid-acpi.c adds or removes that device. */
static bool may_be_missing(const char *name)
{
    return cp_section_is_optional(name) || g_str_equal(name, "vmgenid");
}

static bool check_list(const CpSectionList *list, GBytes *data, Error **errp)
{
    g_autoptr(GArray) sections = cp_sections_list();
    uint64_t total = 0;

    for (; list; list = list->next) {
        const CpSection *saved = list->value;
        Section *s = find_section(sections, saved);

        total += saved->size;
        if (!s && may_be_missing(saved->name)) {
            continue;
        }
        if (!s) {
            error_setg(errp, "the checkpoint has a device '%s' that this VM "
                       "lacks; start with the same devices, in the same order",
                       saved->name);
            return false;
        }
        if (saved->version > s->version) {
            error_setg(errp, "device '%s' was saved by a newer QEMU; load it "
                       "with that one", saved->name);
            return false;
        }
        g_array_remove_index(sections, s - (Section *)sections->data);
    }
    FOR_EACH_ELEMENT(Section, s, sections) {
        if (!may_be_missing(s->name)) {
            error_setg(errp, "this VM has a device '%s' that the checkpoint "
                       "lacks; start without it", s->name);
            return false;
        }
    }
    if (total != g_bytes_get_size(data)) {
        error_setg(errp, "its device state does not match its description");
        return false;
    }
    return true;
}

bool cp_section_load(const Section *s, const CpSection *saved, const void *data,
                     Error **errp)
{
    uint64_t announce_rounds = migration->parameters.announce_rounds;
    QEMUFile *f = stream_begin(&input);
    int ret = -ENOTSUP;
    bool ok;

    /* The stream only reads it, and gives it back below. */
    input.buffer->data = (void *)data;
    input.buffer->usage = saved->size;
    vmstate_get_array = cp_devices_get_array;
    cp_section_loading = true;
    /* The guest has not moved, so virtio-net must not announce it anew. */
    migration->parameters.announce_rounds = 0;
    if (s->vmsd) {
        ret = vmstate_load_state(f, s->vmsd, s->opaque, saved->version);
    } else if (s->ops->load_state) {
        ret = s->ops->load_state(f, s->opaque, saved->version);
    }
    migration->parameters.announce_rounds = announce_rounds;
    cp_section_loading = false;
    vmstate_get_array = NULL;
    ok = ret >= 0 && qemu_get_byte(f) == QEMU_VM_SECTION_FOOTER &&
         !qemu_file_get_error(f);
    input.buffer->data = NULL;
    if (!ok) {
        error_setg(errp, "device '%s' refused its saved state; start with the "
                   "options that it had in the checkpoint, and the same -smp",
                   s->name);
    }
    return ok;
}

/*
 * Load either the @early sections, which have to come before RAM (virtio-mem),
 * or the others.  @skip, unless NULL, picks some by name that are left out.
 */
static bool load_devices(const CpSectionList *list, GBytes *bytes, bool early,
                         bool (*skip)(const char *name), Error **errp)
{
    g_autoptr(GArray) sections = cp_sections_list();
    const uint8_t *data = g_bytes_get_data(bytes, NULL);

    if (!early) {
        cpu_synchronize_all_pre_loadvm();
    }
    for (; list; data += list->value->size, list = list->next) {
        Section *s = find_section(sections, list->value);

        if (s && list->value->size &&
            early == (s->vmsd && s->vmsd->early_setup) &&
            !(skip && skip(s->name)) &&
            !cp_section_load(s, list->value, data, errp)) {
            return false;
        }
    }
    if (!early) {
        cp_cpu_put_loaded();
    }
    return true;
}

/* Without a reset, SCSI disks and GPUs would duplicate requests or resources */
static bool skip_in_reload(const char *name)
{
    return cp_section_is_optional(name) ||
           g_str_has_suffix(name, "/scsi-disk") ||
           g_str_has_suffix(name, "/virtio-gpu");
}

bool cp_devices_reload(const CpSectionList *list, GBytes *data, Error **errp)
{
    return load_devices(list, data, false, skip_in_reload, errp);
}

/* The back ends' connections stay as they are. */
bool cp_devices_load_own(const CpDevices *wanted, bool early, Error **errp)
{
    return load_devices(wanted->sections, wanted->data, early,
                        cp_section_is_optional, errp);
}

static bool devices_freeze(void *opaque, Error **errp)
{
    CpCapture *cap = opaque;
    GBytes *data = cp_devices_save(&cap->machine->sections, errp);

    if (data) {
        cp_capture_put_blob(cap, CP_DEVICES_MAP, data);
    }
    return data;
}

const CpCaptureOps cp_capture_devices = { .freeze = devices_freeze };

typedef struct DeviceLoad {
    CpLoad *load;
    CpDevices wanted;
    CpDevices old;
} DeviceLoad;

static void *load_check(CpLoad *load, Error **errp)
{
    g_autoptr(GBytes) data = load->again
        ? g_bytes_ref(cp_session_get("devices"))
        : cp_store_read_blob(load->store, load->manifest, CP_DEVICES_MAP,
                             DEVICE_STATE_MAX, errp);
    DeviceLoad *dl;

    if (!data || !check_list(load->machine->sections, data, errp)) {
        return NULL;
    }
    dl = g_new0(DeviceLoad, 1);
    dl->load = load;
    dl->wanted.sections = load->machine->sections;
    dl->wanted.data = g_steal_pointer(&data);
    return dl;
}

static bool load_apply(void *opaque, Error **errp)
{
    DeviceLoad *dl = opaque;

    dl->old.data = cp_devices_save(&dl->old.sections, errp);
    trace_cp_load_step("saved");
    return dl->old.data;
}

static bool load_skip_reset(void *opaque)
{
    DeviceLoad *dl = opaque;

    return dl->load->kind == CP_LOAD_ROLLBACK &&
           cp_devices_roll_back(&dl->old, &dl->wanted);
}

static bool load_pass(DeviceLoad *dl, bool early, Error **errp)
{
    CpDevices *state = dl->load->reverting ? &dl->old : &dl->wanted;

    return dl->load->kind == CP_LOAD_ROLLBACK
           ? cp_devices_load_own(state, early, errp)
           : load_devices(state->sections, state->data, early, NULL, errp);
}

static bool load_repair(void *opaque, Error **errp)
{
    return load_pass(opaque, true, errp);
}

static bool load_finish(void *opaque, Error **errp)
{
    return load_pass(opaque, false, errp);
}

/* Devices read RAM and disks as they load, so this is reverted after those. */
static void load_revert(void *opaque)
{
    DeviceLoad *dl = opaque;

    if (dl->load->reverting && !load_pass(dl, false, NULL)) {
        dl->load->wrecked = true;
    }
}

static void load_end(void *opaque, bool loaded)
{
    g_autofree DeviceLoad *dl = opaque;

    /* The next load may be of the same checkpoint again. */
    if (loaded && dl->load->kind == CP_LOAD_ROLLBACK) {
        cp_session_set("devices", g_bytes_ref(dl->wanted.data),
                       (GDestroyNotify)g_bytes_unref);
    }
    g_bytes_unref(dl->wanted.data);
    g_bytes_unref(dl->old.data);
    qapi_free_CpSectionList(dl->old.sections);
}

const CpLoadOps cp_load_devices = {
    .check = load_check,
    .check_while_running = true,
    .apply = load_apply,
    .skip_reset = load_skip_reset,
    .repair = load_repair,
    .finish = load_finish,
    .revert = load_revert,
    .end = load_end,
};
