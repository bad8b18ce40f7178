/*
 * Whether a guest can go on with this VM's CPU
 *
 * TCG's models are the same on every host, so the CPU has to be just the same:
 * the model, and each of its properties.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/core/cpu.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-visit-checkpoint-machine.h"
#include "qemu/cutils.h"
#include "virt.h"

static bool is_feature(const ObjectProperty *prop)
{
    static const char *const others[] = {
        "realized", "hotplugged",
        /* These depend on how the machine boots, which a load takes over. */
        "psci-conduit", "start-powered-off", NULL
    };
    static const char *const types[] = {
        "bool", "int8", "int32", "uint8", "uint16", "uint32", "uint64", "str",
        NULL
    };

    return prop->get && prop->set && !g_strv_contains(others, prop->name) &&
           g_strv_contains(types, prop->type);
}

/* A feature that is on has just its name, and one that is off is left out. */
static strList *list_features(Object *cpu)
{
    g_autoptr(GPtrArray) texts = g_ptr_array_new();
    strList *list = NULL, **tail = &list;
    ObjectPropertyIterator iter;
    ObjectProperty *prop;

    object_property_iter_init(&iter, cpu);
    while ((prop = object_property_iter_next(&iter))) {
        g_autofree char *value = is_feature(prop)
            ? object_property_print(cpu, prop->name, false, NULL) : NULL;

        if (!g_strcmp0(value, "true")) {
            g_ptr_array_add(texts, g_strdup(prop->name));
        } else if (value && strcmp(value, "false")) {
            g_ptr_array_add(texts, g_strconcat(prop->name, "=", value, NULL));
        }
    }
    g_ptr_array_sort(texts, (GCompareFunc)qemu_pstrcmp0);
    FOR_EACH_POINTER(char, text, texts) {
        QAPI_LIST_APPEND(tail, text);
    }
    return list;
}

static const CpCpu *own_cpu(void)
{
    static CpCpu cpu;

    if (!cpu.model) {
        cpu.model = cpu_model_from_type(object_get_typename(OBJECT(first_cpu)));
        cpu.vendor = g_strdup("");
        cpu.features = list_features(OBJECT(first_cpu));
    }
    return &cpu;
}

CpCpu *cp_cpu_describe(void)
{
    return QAPI_CLONE(CpCpu, own_cpu());
}

/* Those of -cpu are -global options to QEMU, and are described as such. */
strList *cp_cpu_settings(void)
{
    return NULL;
}

bool cp_cpu_check(const CpMachine *machine, Error **errp)
{
    const CpCpu *saved = machine->cpu, *own = own_cpu();
    g_autoptr(GString) settings = g_string_new(NULL);

    if (strcmp(saved->model, own->model)) {
        error_setg(errp, "its CPU is of another model; start with -cpu %s",
                   saved->model);
        return false;
    }
    for (const strList *l = saved->features; l; l = l->next) {
        if (!cp_list_has(own->features, l->value)) {
            g_string_append_printf(settings, ",%s%s", l->value,
                                   strchr(l->value, '=') ? "" : "=on");
        }
    }
    for (const strList *l = own->features; l; l = l->next) {
        if (!strchr(l->value, '=') && !cp_list_has(saved->features, l->value)) {
            g_string_append_printf(settings, ",%s=off", l->value);
        }
    }
    if (settings->len) {
        error_setg(errp, "its CPU has other features than this VM's; start "
                   "with -cpu %s%s", saved->model, settings->str);
    }
    return !settings->len;
}

void cp_cpu_warn_unportable(void)
{
}

void cp_cpu_adopt(const CpCpu *cpu)
{
}
