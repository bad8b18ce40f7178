/*
 * Whether a guest can go on with this VM's CPU
 *
 * A guest looks at CPUID once and relies on it for good, so it needs every
 * feature that it saw.  The exceptions are those that an accelerator adds to a
 * model by default, since a VM started without -cpu must load under both.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/x86.h"
#include "cpu-internal.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "system/kvm.h"
#include "system/tcg.h"

/* kvmclock and x2apic are emulated; without the rest, a guest runs as well. */
static const char *const fine_under_tcg[] = {
    "kvmclock", "kvmclock-stable-bit", "kvm-nopiodelay", "kvm-asyncpf",
    "kvm-steal-time", "kvm-pv-eoi", "kvm-msi-ext-dest-id", "x2apic", NULL
};

/*
 * KVM turns off the first two; vmstate_cp_cpu refuses a guest that uses SVM.
 * Every host can run SSE3, even where a software KVM does not report it.
 */
static const char *const fine_under_kvm[] = { "svm", "acpi", "pni", NULL };

typedef bool FeatureTest(const char *name, FeatureWord w, uint64_t bit);

static strList *list_features(FeatureTest *test)
{
    strList *list = NULL, **tail = &list;

    for (FeatureWord w = 0; w < FEATURE_WORDS; w++) {
        for (int i = 0; i < 64; i++) {
            const char *name = feature_word_info[w].feat_names[i];

            if (name && test(name, w, 1ULL << i)) {
                QAPI_LIST_APPEND(tail, g_strdup(name));
            }
        }
    }
    return list;
}

static bool cpu_has(const char *name, FeatureWord w, uint64_t bit)
{
    return X86_CPU(first_cpu)->env.features[w] & bit;
}

/* Could a guest that saw this under KVM go on under TCG? */
static bool portable(const char *name, FeatureWord w, uint64_t bit)
{
    /* Hosts differ from TCG in where XSAVE puts the protection keys. */
    return g_strv_contains(fine_under_tcg, name) ||
           ((feature_word_info[w].tcg_features & bit) && strcmp(name, "pku"));
}

static bool cpu_has_unportable(const char *name, FeatureWord w, uint64_t bit)
{
    return cpu_has(name, w, bit) && !portable(name, w, bit);
}

static bool list_has(const strList *list, const char *name)
{
    while (list && strcmp(list->value, name)) {
        list = list->next;
    }
    return list;
}

CpCpu *cp_cpu_describe(void)
{
    CpCpu *cpu = g_new0(CpCpu, 1);

    cpu->model = cpu_model_from_type(object_get_typename(OBJECT(first_cpu)));
    cpu->vendor = object_property_get_str(OBJECT(first_cpu), "vendor",
                                          &error_abort);
    cpu->features = list_features(cpu_has);
    return cpu;
}

void cp_cpu_warn_unportable(void)
{
    g_autoptr(strList) names = list_features(cpu_has_unportable);
    g_autoptr(CpCpu) cpu = cp_cpu_describe();
    g_autoptr(GString) flags = g_string_new(NULL);

    for (strList *l = names; l; l = l->next) {
        g_string_append_printf(flags, ",-%s", l->value);
    }
    if (kvm_enabled() && names) {
        warn_report("These checkpoints will not load under TCG, which lacks "
                    "some of this CPU's features; to avoid that, start "
                    "without -cpu, or with -cpu %s%s", cpu->model, flags->str);
    }
}

bool cp_cpu_check(const CpMachine *machine, Error **errp)
{
    g_autoptr(strList) ours = list_features(cpu_has);
    g_autoptr(strList) portables = list_features(portable);
    g_autoptr(GString) impossible = g_string_new(NULL);
    g_autoptr(GString) missing = g_string_new(NULL);
    bool crossing = machine->kvm != kvm_enabled();

    for (strList *l = machine->cpu->features; l; l = l->next) {
        if (crossing && !list_has(portables, l->value)) {
            g_string_append_printf(impossible, ",-%s", l->value);
        } else if (!list_has(ours, l->value) &&
                   !(tcg_enabled() ? g_strv_contains(fine_under_tcg, l->value)
                     : crossing && g_strv_contains(fine_under_kvm, l->value))) {
            g_string_append_printf(missing, ",+%s", l->value);
        }
    }

    if (impossible->len) {
        error_setg(errp, "its CPU has features that cannot move between KVM "
                   "and TCG; load it under %s, or take checkpoints with "
                   "-cpu %s%s", machine->kvm ? "KVM" : "TCG",
                   machine->cpu->model, impossible->str);
    } else if (missing->len) {
        error_setg(errp, "its CPU has features that this VM's lacks; start "
                   "with -cpu %s%s", machine->cpu->model, missing->str);
    }
    return !impossible->len && !missing->len;
}

void cp_cpu_adopt(const CpCpu *saved)
{
    CPUState *cs;

    if (!tcg_enabled()) {
        return;
    }
    CPU_FOREACH(cs) {
        /* KVM shows the host's vendor, which decides how system calls work. */
        object_property_set_str(OBJECT(cs), "vendor", saved->vendor, NULL);
        if (list_has(saved->features, "x2apic")) {
            X86_CPU(cs)->env.features[FEAT_1_ECX] |= CPUID_EXT_X2APIC;
        }
    }
}
