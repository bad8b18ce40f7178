/*
 * -device checkpoint-port: the guest asks for checkpoints and rollbacks
 *
 * The vCPU that gives a command is parked until it has its answer.  So a
 * checkpoint catches it just before it reads the status.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/recovery.h"
#include "checkpoint/sim.h"
#include "checkpoint/travel.h"
#include "cp/accel/throttle.h"
#include "cp/checkpoint/engine/engine.h"
#include "cp/checkpoint/engine/vm.h"
#include "cp/checkpoint/ram/regions.h"
#include "cp/guest/port.h"
#include "hw/core/cpu.h"
#include "hw/pci/pci_device.h"
#include "hw/qdev-properties.h"
#include "migration/vmstate.h"
#include "qapi/error.h"
#include "qemu/log.h"
#include "qemu/timer.h"
#include "system/hostmem.h"
#include "trace/trace-cp.h"

#define TYPE_CP_PORT "checkpoint-port"
OBJECT_DECLARE_SIMPLE_TYPE(CpPort, CP_PORT)

struct CpPort {
    PCIDevice parent;
    MemoryRegion registers;
    HostMemoryBackend *shared;

    /* The guest's, and saved with it */
    uint8_t label[CP_PORT_LABEL_SIZE];
    uint8_t command;
    uint8_t status;
    QEMUTimer *heartbeat;
    CpRegions *regions;

    /* The host's, which a load does not replace */
    bool resumed; /* a checkpoint was loaded since the last command */
    bool asking; /* the engine has @request */
    int64_t throttled_ms; /* cp_throttled_ms() when @heartbeat was last set */
    CpRequest request;
    CpTakeOptions take;
    CpLoadOptions load; /* borrows the label of @take */
    GHashTable *labels; /* the guest's; limited, since none is pruned */
};

static CpPort *the_port;

static bool is_simulated(void)
{
    return cp_sim_running() || cp_travelling;
}

static void answered(CpRequest *req)
{
    CpPort *port = req->opaque;
    bool load = req->serve == cp_serve_load;

    port->asking = false;
    if (req->err) {
        qemu_log_mask(LOG_GUEST_ERROR, TYPE_CP_PORT ": %s\n",
                      error_get_pretty(req->err));
    }
    /* After a rollback, the status is that of the checkpoint. */
    if (port->status == CP_PORT_BUSY && req->err) {
        port->status = load && req->id == CP_NO_ID ? CP_PORT_NOT_FOUND
                                                   : CP_PORT_FAILED;
    } else if (port->status == CP_PORT_BUSY && !load) {
        port->status = CP_PORT_DONE;
    }
    error_free(req->err);
    cp_vcpus_unpark();
}

static bool may_use_label(CpPort *port, const char *label)
{
    if (g_hash_table_size(port->labels) < CP_PORT_MAX_LABELS) {
        g_hash_table_add(port->labels, g_strdup(label));
    }
    return g_hash_table_contains(port->labels, label);
}

static int submit_request(CpPort *port)
{
    bool take = port->command == CP_PORT_CHECKPOINT;
    char *label = port->label[0] ? (char *)port->label : NULL;

    if (!memchr(port->label, 0, sizeof(port->label)) ||
        (label && !cp_label_check(label, NULL))) {
        return CP_PORT_INVALID;
    }
    /* A simulation takes and loads nothing, but has to follow its recording. */
    if (is_simulated()) {
        return take ? CP_PORT_DONE : CP_PORT_FAILED;
    }
    if (!cp_active()) {
        return CP_PORT_OFF;
    }
    if (take && label && !may_use_label(port, label)) {
        return CP_PORT_TOO_MANY;
    }

    g_free(port->take.label);
    port->take.label = port->load.label = g_strdup(label);
    port->request = (CpRequest) {
        .serve = take ? cp_serve_take : cp_serve_load,
        .options = take ? (void *)&port->take : &port->load,
        .from_guest = true,
        .complete = answered,
        .opaque = port,
    };
    port->asking = true;
    if (current_cpu) {
        cp_vcpu_park(current_cpu);
    }
    cp_submit(&port->request);
    return port->asking ? CP_PORT_BUSY : CP_PORT_FAILED;
}

static void run_command(CpPort *port, uint64_t command)
{
    port->resumed = false;
    if (command == CP_PORT_CHECKPOINT || command == CP_PORT_ROLLBACK) {
        port->command = command;
        port->status = submit_request(port);
    } else if (command == CP_PORT_EXCLUDE || command == CP_PORT_PERSIST) {
        port->status = cp_regions_finish(command == CP_PORT_PERSIST);
    } else {
        port->status = CP_PORT_INVALID;
    }
}

static int read_status(CpPort *port)
{
    /* Busy without a request: the command predates a load or a migration. */
    if (port->status == CP_PORT_BUSY && !port->asking) {
        if (port->resumed && port->command == CP_PORT_CHECKPOINT) {
            port->status = is_simulated() ? CP_PORT_DONE : CP_PORT_RESUMED;
        } else {
            run_command(port, port->command);
        }
    }
    return port->status;
}

static uint64_t port_read(void *opaque, hwaddr offset, unsigned size)
{
    CpPort *port = opaque;

    switch (offset) {
    case CP_PORT_ID:
        return CP_PORT_MAGIC;
    case CP_PORT_STATUS:
        return read_status(port);
    case CP_PORT_SHARED_SIZE:
        return port->shared ? port->shared->size : 0;
    default:
        return 0;
    }
}

static void await_beat(CpPort *port, int64_t ms)
{
    port->throttled_ms = cp_throttled_ms();
    timer_mod(port->heartbeat, qemu_clock_get_ms(QEMU_CLOCK_VIRTUAL) + ms);
}

static void beat(CpPort *port, uint32_t timeout_ms)
{
    if (timeout_ms) {
        await_beat(port, timeout_ms);
        cp_guest_heartbeat();
    } else {
        timer_del(port->heartbeat);
    }
}

static void missed_beat(void *opaque)
{
    CpPort *port = opaque;
    int64_t owed_ms = cp_throttled_ms() - port->throttled_ms;

    /* A guest that we have kept from running does not hang. */
    if (owed_ms) {
        trace_cp_heartbeat_extended(owed_ms);
        await_beat(port, owed_ms);
    } else {
        cp_guest_crashed(CP_CRASH_HEARTBEAT);
    }
}

static void port_write(void *opaque, hwaddr offset, uint64_t value,
                       unsigned size)
{
    CpPort *port = opaque;

    switch (offset) {
    case CP_PORT_COMMAND:
        if (!port->asking) {
            run_command(port, value);
        }
        break;
    case CP_PORT_HEARTBEAT:
        beat(port, MIN(value, UINT32_MAX));
        break;
    case CP_PORT_KEY:
        cp_regions_begin(value);
        break;
    case CP_PORT_PAGES:
        cp_regions_add_pages(value);
        break;
    case CP_PORT_BYTES:
        cp_regions_add_bytes(value);
        break;
    case CP_PORT_DROP:
        cp_regions_drop(value);
        break;
    case CP_PORT_LABEL ... CP_PORT_LABEL + CP_PORT_LABEL_SIZE - 8:
        stq_le_p(port->label + offset - CP_PORT_LABEL, value);
        break;
    }
}

static const MemoryRegionOps port_ops = {
    .read = port_read,
    .write = port_write,
    .endianness = DEVICE_LITTLE_ENDIAN,
    .valid = { .min_access_size = 8, .max_access_size = 8 },
    .impl = { .min_access_size = 8, .max_access_size = 8 },
};

/* The load has replaced the guest, so drop any request that it had made. */
static void port_loaded(const CpLoad *load)
{
    if (the_port) {
        the_port->resumed = true;
        if (the_port->asking && cp_withdraw(&the_port->request)) {
            the_port->asking = false;
        }
    }
}

const CpListener cp_port_listener = { .loaded = port_loaded };

static void port_reset(DeviceState *dev)
{
    CpPort *port = CP_PORT(dev);

    memset(port->label, 0, sizeof(port->label));
    port->command = port->status = 0;
    port->resumed = false;
    timer_del(port->heartbeat);
    cp_regions_reset();
}

static void port_realize(PCIDevice *dev, Error **errp)
{
    CpPort *port = CP_PORT(dev);

    if (the_port) {
        error_setg(errp, "A VM can have only one " TYPE_CP_PORT);
        return;
    }
    if (port->shared && host_memory_backend_is_mapped(port->shared)) {
        error_setg(errp, "Its memdev is in use; give it one of its own");
        return;
    }
    if (port->shared && (!is_power_of_2(port->shared->size) ||
                         port->shared->size < CP_PORT_PAGE)) {
        error_setg(errp, "The size of its memdev must be a power of 2, and at "
                   "least 4 KiB");
        return;
    }
    memory_region_init_io(&port->registers, OBJECT(dev), &port_ops, port,
                          TYPE_CP_PORT, CP_PORT_SIZE);
    pci_register_bar(dev, 0, PCI_BASE_ADDRESS_SPACE_MEMORY, &port->registers);
    /* The memdev is not registered for migration, so no checkpoint has it. */
    if (port->shared) {
        host_memory_backend_set_mapped(port->shared, true);
        pci_register_bar(dev, CP_PORT_SHARED_BAR,
                         PCI_BASE_ADDRESS_MEM_PREFETCH |
                         PCI_BASE_ADDRESS_MEM_TYPE_64,
                         host_memory_backend_get_memory(port->shared));
    }
    port->heartbeat = timer_new_ms(QEMU_CLOCK_VIRTUAL, missed_beat, port);
    port->regions = cp_regions_init();
    port->labels = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    the_port = CP_PORT(object_ref(port));
}

static const VMStateDescription vmstate_port = {
    .name = TYPE_CP_PORT,
    .version_id = 1,
    .minimum_version_id = 1,
    .fields = (const VMStateField[]) {
        VMSTATE_PCI_DEVICE(parent, CpPort),
        VMSTATE_BUFFER(label, CpPort),
        VMSTATE_UINT8(command, CpPort),
        VMSTATE_UINT8(status, CpPort),
        VMSTATE_TIMER_PTR(heartbeat, CpPort),
        VMSTATE_STRUCT_POINTER(regions, CpPort, vmstate_cp_regions, CpRegions),
        VMSTATE_END_OF_LIST()
    }
};

static const Property port_properties[] = {
    DEFINE_PROP_LINK("memdev", CpPort, shared, TYPE_MEMORY_BACKEND,
                     HostMemoryBackend *),
};

static void port_class_init(ObjectClass *oc, void *data)
{
    PCIDeviceClass *pc = PCI_DEVICE_CLASS(oc);
    DeviceClass *dc = DEVICE_CLASS(oc);

    pc->realize = port_realize;
    pc->vendor_id = CP_PORT_VENDOR;
    pc->device_id = CP_PORT_DEVICE;
    pc->class_id = PCI_CLASS_SYSTEM_OTHER;
    dc->desc = "Lets the guest take checkpoints and roll back";
    dc->vmsd = &vmstate_port;
    dc->hotpluggable = false;
    device_class_set_legacy_reset(dc, port_reset);
    device_class_set_props(dc, port_properties);
    set_bit(DEVICE_CATEGORY_MISC, dc->categories);
}

static const TypeInfo port_types[] = {
    {
        .name = TYPE_CP_PORT,
        .parent = TYPE_PCI_DEVICE,
        .instance_size = sizeof(CpPort),
        .class_init = port_class_init,
        .interfaces = (InterfaceInfo[]) {
            { INTERFACE_CONVENTIONAL_PCI_DEVICE }, { }
        },
    },
};

DEFINE_TYPES(port_types)
