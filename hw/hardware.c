/*
 * Describing the hardware, so that qemu-lab can build it again
 *
 * This reads the machine as it is, not its command line, and so covers defaults
 * and hot-plugged devices.  Back ends appear by their ids only.  qemu-lab must
 * allow each key that is written here (ALLOWED_OPTIONS in its machine.py).
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/migration/devices.h"
#include "cp/target/target.h"
#include "hw/acpi/vmgenid.h"
#include "hw/boards.h"
#include "hw/char/parallel.h"
#include "hw/pci/pci_device.h"
#include "hw/qdev-properties.h"
#include "net/net.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-visit-checkpoint-machine.h"
#include "qobject/qjson.h"
#include "qobject/qstring.h"
#include "qom/qom-qobject.h"
#include "system/block-backend.h"
#include "system/cpu-timers.h"
#include "system/hostmem.h"
#include "system/numa.h"
#include "system/runstate-action.h"
#include "system/system.h"
#include "hardware.h"

typedef struct Builder {
    CpComponentList **tail;
    strList **properties; /* the tail of the latest component's */
} Builder;

/* In the order of their creation, which decides the names of buses. */
static GQueue devices;
/* A cache of all but the policies, whose changes nothing notifies us of */
static CpComponentList *described;
static GQueue listed; /* the devices that it has, in its order */

static void begin(Builder *b, CpComponentKind kind)
{
    CpComponent *component = g_new0(CpComponent, 1);

    component->kind = kind;
    b->properties = &component->properties;
    QAPI_LIST_APPEND(b->tail, component);
}

static void G_GNUC_PRINTF(2, 3) add(Builder *b, const char *format, ...)
{
    g_autofree char *text = NULL;
    va_list args;

    va_start(args, format);
    text = g_strdup_vprintf(format, args);
    va_end(args);
    QAPI_LIST_APPEND(b->properties, g_utf8_make_valid(text, -1));
}

/* As it is written on the command line; NULL for a list or a structure. */
static char *text_of(QObject *value)
{
    switch (value ? qobject_type(value) : QTYPE_NONE) {
    case QTYPE_QSTRING:
        return g_strdup(qstring_get_str(qobject_to(QString, value)));
    case QTYPE_QNUM:
    case QTYPE_QBOOL:
        return g_string_free(qobject_to_json(value), false);
    default:
        return NULL;
    }
}

static char *property_text(Object *obj, const char *name)
{
    QObject *value = object_property_get_qobject(obj, name, NULL);
    char *text = text_of(value);

    qobject_unref(value);
    return text;
}

static void add_named(Builder *b, Object *obj, const char *const *names)
{
    for (; names && *names; names++) {
        g_autofree char *text = property_text(obj, *names);

        if (text) {
            add(b, "%s=%s", *names, text);
        }
    }
}

static void describe_board(Builder *b, MachineState *ms)
{
    CpBoard board = cp_board();
    const CpuTopology *smp = &ms->smp;

    begin(b, CP_COMPONENT_KIND_MACHINE);
    add_named(b, OBJECT(ms), board.properties);
    add_named(b, OBJECT(ms), board.fixed);
    add(b, "usb=%s", machine_usb(ms) ? "on" : "off");
    if (board.setting) {
        add(b, "%s", board.setting);
    }
    if (ms->memdev) {
        add(b, "memory-backend=%s",
            object_get_canonical_path_component(OBJECT(ms->memdev)));
    }
    begin(b, CP_COMPONENT_KIND_SMP);
    add(b, "cpus=%u", smp->cpus);
    add(b, "maxcpus=%u", smp->max_cpus);
    add(b, "sockets=%u", smp->sockets);
    add(b, "cores=%u", smp->cores);
    add(b, "threads=%u", smp->threads);
    if (smp->clusters > 1) {
        add(b, "clusters=%u", smp->clusters);
    }
    if (smp->dies > 1 || smp->modules > 1) {
        add(b, "dies=%u", smp->dies);
        add(b, "modules=%u", smp->modules);
    }
    begin(b, CP_COMPONENT_KIND_MEMORY);
    add(b, "size=%" PRIu64 "B", (uint64_t)ms->ram_size);
    if (ms->maxram_size > ms->ram_size) {
        add(b, "maxmem=%" PRIu64 "B", (uint64_t)ms->maxram_size);
        add(b, "slots=%" PRIu64, ms->ram_slots);
    }
    if (board.firmware_size >= 0) {
        begin(b, CP_COMPONENT_KIND_FIRMWARE);
        add(b, "size=%" PRId64, board.firmware_size);
    }
    begin(b, CP_COMPONENT_KIND_CPU);
    *b->properties = cp_cpu_settings();
}

static void describe_global(void *opaque, void *builder)
{
    GlobalProperty *global = opaque;

    if (global->used) {
        begin(builder, CP_COMPONENT_KIND_GLOBAL);
        add(builder, "driver=%s", global->driver);
        add(builder, "property=%s", global->property);
        add(builder, "value=%s", global->value);
    }
}

static int describe_backend(Object *obj, void *builder)
{
    if (object_dynamic_cast(obj, TYPE_MEMORY_BACKEND)) {
        begin(builder, CP_COMPONENT_KIND_BACKEND);
        add(builder, "id=%s", object_get_canonical_path_component(obj));
        add_named(builder, obj, (const char *const []) {
            "size", "x-use-canonical-path-for-ramblock-id", NULL
        });
    }
    return 0;
}

static void describe_numa(Builder *b, MachineState *ms)
{
    for (int n = 0; ms->numa_state && n < ms->numa_state->num_nodes; n++) {
        Object *memdev = OBJECT(ms->numa_state->nodes[n].node_memdev);

        /* QEMU makes this node by itself for hot-pluggable memory. */
        if (!memdev && ms->numa_state->num_nodes == 1) {
            return;
        }
        begin(b, CP_COMPONENT_KIND_NUMA);
        add(b, "nodeid=%d", n);
        if (memdev) {
            add(b, "memdev=%s", object_get_canonical_path_component(memdev));
        }
        for (int i = 0; i < ms->possible_cpus->len; i++) {
            if (ms->possible_cpus->cpus[i].props.node_id == n) {
                add(b, "cpus=%d", i);
            }
        }
    }
}

static void describe_roms_and_ports(Builder *b)
{
    for (int i = 0; i < nb_option_roms; i++) {
        g_autofree char *name = g_path_get_basename(option_rom[i].name);

        if (g_strcmp0(name, cp_board().implied_rom)) {
            begin(b, CP_COMPONENT_KIND_ROM);
            add(b, "name=%s", name);
            add(b, "bootindex=%d", option_rom[i].bootindex);
        }
    }
    for (int i = 0; serial_hd(i); i++) {
        begin(b, CP_COMPONENT_KIND_SERIAL);
    }
    for (int i = 0; i < MAX_PARALLEL_PORTS && parallel_hds[i]; i++) {
        begin(b, CP_COMPONENT_KIND_PARALLEL);
    }
}

/* A virtio device's drive is its child's; usb-storage's is on its own bus. */
static void add_drive(Builder *b, Object *obj)
{
    for (BlockBackend *blk = blk_all_next(NULL); blk; blk = blk_all_next(blk)) {
        Object *dev = OBJECT(blk_get_attached_dev(blk));
        g_autofree char *id = NULL;

        while (dev && dev != obj) {
            dev = dev->parent;
        }
        if (!dev) {
            continue;
        }
        if (*blk_name(blk)) {
            add(b, "drive=%s", blk_name(blk));
        } else if (blk_bs(blk)) {
            id = blk_get_attached_dev_id(blk);
            add(b, "blockdev=%s", id);
        }
    }
}

/* Add @prop if the user can set it, and it does not have its default. */
static void add_property(Builder *b, Object *obj, ObjectProperty *prop)
{
    PCIDevice *pci = (PCIDevice *)object_dynamic_cast(obj, TYPE_PCI_DEVICE);
    g_autofree char *text = NULL;
    g_autofree char *usual = NULL;

    if (!prop->get || !prop->set || g_str_equal(prop->name, "realized") ||
        (g_str_has_prefix(prop->type, "link<") &&
         !strstr(prop->type, TYPE_MEMORY_BACKEND))) {
        return;
    }
    if (g_str_equal(prop->name, "drive")) {
        add_drive(b, obj);
    } else if (pci && g_str_equal(prop->name, "addr")) {
        add(b, "addr=%x.%x", PCI_SLOT(pci->devfn), PCI_FUNC(pci->devfn));
    } else if (pci && g_str_equal(prop->name, "multifunction")) {
        /* SR-IOV turns the property on, but not the bit. */
        if (pci->config[PCI_HEADER_TYPE] & PCI_HEADER_TYPE_MULTI_FUNCTION) {
            add(b, "multifunction=true");
        }
    } else if (pci && g_str_equal(prop->name, "romfile")) {
        text = pci->romfile && *pci->romfile ? g_path_get_basename(pci->romfile)
                                             : g_strdup("");
        add(b, "romfile=%s", text);
    } else {
        text = property_text(obj, prop->name);
        usual = text_of(prop->defval);
        if (text && *text && g_strcmp0(text, usual)) {
            add(b, "%s=%s", prop->name,
                g_str_has_prefix(text, "/objects/") ? text + strlen("/objects/")
                                                    : text);
        }
    }
}

static bool is_in(DeviceState *dev, const char *container)
{
    return OBJECT(dev)->parent == machine_get_container(container);
}

/* What the board adds by default, or for -drive, -nic, -vga or -debugcon */
static bool is_optional(DeviceState *dev)
{
    static const char *const types[] = {
        "floppy", "ide-device", "isa-debugcon", "lsi53c895a", "scsi-device",
        NULL
    };
    DeviceClass *dc = DEVICE_GET_CLASS(dev);

    return dc->user_creatable && is_in(dev, "unattached") &&
           (test_bit(DEVICE_CATEGORY_NETWORK, dc->categories) ||
            test_bit(DEVICE_CATEGORY_DISPLAY, dc->categories) ||
            cp_device_is_one_of(dev, types));
}

static void describe_device(void *opaque, void *builder)
{
    DeviceState *dev = opaque;
    bool by_user = is_in(dev, "peripheral") || is_in(dev, "peripheral-anon");
    ObjectPropertyIterator iter;
    ObjectProperty *prop;

    if (object_dynamic_cast(opaque, "cfi.pflash01")) {
        begin(builder, CP_COMPONENT_KIND_FLASH);
        add_drive(builder, opaque);
        return;
    }
    if (!dev->realized || (!by_user && !is_optional(dev))) {
        return;
    }
    begin(builder, CP_COMPONENT_KIND_DEVICE);
    g_queue_push_tail(&listed, dev);
    add(builder, "driver=%s", object_get_typename(opaque));
    /* Rebuilt without an id, it would renumber the user's nameless devices. */
    if (!by_user) {
        add(builder, "id=board%d", g_queue_index(&devices, dev));
    } else if (dev->id) {
        add(builder, "id=%s", dev->id);
    }
    if (dev->parent_bus && dev->parent_bus != sysbus_get_default()) {
        add(builder, "bus=%s", dev->parent_bus->name);
    }
    if (object_dynamic_cast(opaque, TYPE_CPU)) {
        add_named(builder, opaque,
                  (const char *const []) { cp_board().cpu_id_property, NULL });
        return;
    }
    /* Its only property is the id, which is not for another VM to have. */
    if (object_dynamic_cast(opaque, TYPE_VMGENID)) {
        return;
    }
    object_property_iter_init(&iter, opaque);
    while ((prop = object_property_iter_next(&iter))) {
        add_property(builder, opaque, prop);
    }
}

static void describe_netdev(NICState *nic, void *builder)
{
    NetClientState *peer = qemu_get_queue(nic)->peer;

    if (peer) {
        begin(builder, CP_COMPONENT_KIND_NETDEV);
        add(builder, "id=%s", peer->name);
        add(builder, "vnet-hdr=%s", qemu_has_vnet_hdr(peer) ? "on" : "off");
    }
}

static void describe_policies(Builder *b)
{
    static const char *const clocks[] = {
        [QEMU_CLOCK_REALTIME] = "rt",
        [QEMU_CLOCK_VIRTUAL] = "vm",
        [QEMU_CLOCK_HOST] = "host",
    };

    begin(b, CP_COMPONENT_KIND_RTC);
    add(b, "clock=%s", clocks[rtc_clock]);
    begin(b, CP_COMPONENT_KIND_ACTION);
    add(b, "reboot=%s", RebootAction_str(reboot_action));
    if (icount_enabled() == ICOUNT_PRECISE) {
        begin(b, CP_COMPONENT_KIND_ICOUNT);
        add(b, "shift=%d", ctz64(icount_to_ns(1)));
    }
}

static void fill_cache(void)
{
    Builder b = { .tail = &described };

    if (!described) {
        g_queue_clear(&listed);
        describe_board(&b, current_machine);
        g_ptr_array_foreach(global_props(), describe_global, &b);
        object_child_foreach(object_get_objects_root(), describe_backend, &b);
        describe_numa(&b, current_machine);
        describe_roms_and_ports(&b);
        qemu_foreach_nic(describe_netdev, &b);
        g_queue_foreach(&devices, describe_device, &b);
    }
}

CpComponentList *cp_hardware_describe(void)
{
    CpComponentList *all;
    Builder b;

    fill_cache();
    all = QAPI_CLONE(CpComponentList, described);
    for (b.tail = &all; *b.tail;) {
        b.tail = &(*b.tail)->next;
    }
    describe_policies(&b);
    return all;
}

void cp_hardware_changed(void)
{
    g_clear_pointer(&described, qapi_free_CpComponentList);
}

void cp_hardware_foreach_device(CpDeviceFunc *fn, void *opaque)
{
    GList *link;

    fill_cache();
    link = listed.head;
    for (CpComponentList *c = described; c; c = c->next) {
        if (c->value->kind == CP_COMPONENT_KIND_DEVICE) {
            fn(link->data, c->value, opaque);
            link = link->next;
        }
    }
}

const char *cp_component_get(const CpComponent *component, const char *key)
{
    size_t length = strlen(key);

    for (const strList *p = component->properties; p; p = p->next) {
        if (!strncmp(p->value, key, length) && p->value[length] == '=') {
            return p->value + length + 1;
        }
    }
    return NULL;
}

bool cp_hardware_check_board(const CpMachine *machine, Error **errp)
{
    const CpComponent *board = machine->hardware ? machine->hardware->value
                                                 : NULL;
    const char *const *name = cp_board().fixed;
    g_autoptr(GString) options = g_string_new(NULL);

    for (; board && name && *name; name++) {
        g_autofree char *ours = property_text(OBJECT(current_machine), *name);
        const char *saved = cp_component_get(board, *name);

        if (saved && g_strcmp0(saved, ours)) {
            g_string_append_printf(options, ",%s=%s", *name, saved);
        }
    }
    if (options->len) {
        error_setg(errp, "the checkpoint's machine has other settings; start "
                   "with -machine %s%s", machine->type, options->str);
    }
    return !options->len;
}

static void device_added(DeviceListener *listener, DeviceState *dev)
{
    /* All listeners hear of a device again when another one registers. */
    if (g_queue_find(&devices, dev)) {
        return;
    }
    /* Take a reference: if the plug fails later, no listener is told. */
    g_queue_push_tail(&devices, object_ref(dev));
    cp_hardware_changed();
}

static void device_removed(DeviceListener *listener, DeviceState *dev)
{
    if (g_queue_remove(&devices, dev)) {
        object_unref(dev);
    }
    cp_hardware_changed();
}

void cp_hardware_init(void)
{
    static DeviceListener listener = {
        .realize = device_added,
        .unrealize = device_removed,
    };

    device_listener_register(&listener);
}
