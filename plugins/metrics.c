/*
 * Writing a plugin's metrics
 *
 * The plugin counts only for each vCPU.  Whenever one enters another address
 * space, what it has added meanwhile goes to the one that it leaves.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "metrics.h"

typedef struct Vcpu {
    const char *space; /* an interned string; NULL outside run-to-cp */
    uint64_t *settled; /* its values when it entered that */
} Vcpu;

static const char *plugin_name;
static const char *const *metric_names;
static int metrics;
static MetricFunc *value_of;
static Vcpu *vcpus;
static GHashTable *spaces; /* an array of values, by the id */

void metrics_init(const char *plugin, const char *const *names,
                  MetricFunc *value, int count)
{
    plugin_name = plugin;
    metric_names = names;
    metrics = g_strv_length((char **)names);
    value_of = value;
    vcpus = g_new0(Vcpu, count);
    for (int i = 0; i < count; i++) {
        vcpus[i].settled = g_new0(uint64_t, metrics);
    }
    spaces = g_hash_table_new_full(NULL, NULL, NULL, g_free);
}

static void settle(int index)
{
    Vcpu *vcpu = &vcpus[index];
    uint64_t *sums = g_hash_table_lookup(spaces, vcpu->space);

    for (int i = 0; i < metrics; i++) {
        uint64_t added = value_of(index, i) - vcpu->settled[i];

        if (added && vcpu->space) {
            if (!sums) {
                sums = g_new0(uint64_t, metrics);
                g_hash_table_insert(spaces, (void *)vcpu->space, sums);
            }
            sums[i] += added;
        }
        vcpu->settled[i] += added;
    }
}

void qemu_cp_plugin_enter(unsigned int vcpu, const char *id)
{
    settle(vcpu);
    vcpus[vcpu].space = g_intern_string(id);
}

const char *metrics_space(int vcpu)
{
    return vcpus[vcpu].space ?: "";
}

static void append_object(GString *json, const uint64_t *values)
{
    for (int i = 0; i < metrics; i++) {
        g_string_append_printf(json, "%s\"%s\": %" PRIu64, i ? ", " : "{",
                               metric_names[i], values[i]);
    }
    g_string_append(json, "}");
}

static void write_json(const char *kind, GString *json)
{
    g_autofree char *name = g_strdup_printf("%s.%s.json", plugin_name, kind);
    FILE *file = create_file(name);

    fprintf(file, "%s\n", json->str);
    close_file(file, name);
}

static void append_space(void *id, void *values, void *opaque)
{
    GString *json = opaque;

    g_string_append_printf(json, "%s\"%s\": ", json->len > 1 ? ",\n" : "",
                           (char *)id);
    append_object(json, values);
}

void metrics_write(void)
{
    g_autofree uint64_t *totals = g_new0(uint64_t, metrics);
    g_autoptr(GString) json = g_string_new("[");

    for (int index = 0; index < qemu_plugin_num_vcpus(); index++) {
        uint64_t *values = vcpus[index].settled;

        settle(index);
        g_string_append(json, index ? ",\n" : "");
        append_object(json, values);
        for (int i = 0; i < metrics; i++) {
            totals[i] += values[i];
            values[i] = 0;
        }
    }
    write_json("vcpus", g_string_append(json, "]"));

    append_object(g_string_truncate(json, 0), totals);
    write_json("metrics", json);

    g_hash_table_foreach(spaces, append_space, g_string_assign(json, "{"));
    write_json("spaces", g_string_append(json, "}"));
    g_hash_table_remove_all(spaces);
}
