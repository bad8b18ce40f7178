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
#include "checkpoint/exports.h"
#include "cp/checkpoint/engine/load.h"
#include "cpu.h"
#include "cpu-internal.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "system/kvm.h"
#include "system/runstate.h"
#include "system/tcg.h"
#include "x86.h"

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

/* Once a vCPU has run, KVM refuses to change its CPUID table. */
static bool has_run;

static void vm_state_changed(void *opaque, bool running, RunState state)
{
    has_run |= running;
}

void cp_target_init(void)
{
    ObjectClass *host = object_class_by_name(X86_CPU_TYPE_NAME("host"));

    cp_clock_init();
    qemu_add_vm_change_state_handler(vm_state_changed, NULL);
    /* Allow -cpu host; it is like "max" until cp_cpu_adopt() trims it. */
    if (tcg_enabled() && cp_startup_load) {
        X86_CPU_CLASS(host)->host_cpuid_required = false;
    }
}

static bool same_vendor(CPUState *cs, const CpCpu *saved)
{
    g_autofree char *vendor = object_property_get_str(OBJECT(cs), "vendor",
                                                      &error_abort);

    return g_str_equal(vendor, saved->vendor);
}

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

CpCpu *cp_cpu_describe(void)
{
    CpCpu *cpu = g_new0(CpCpu, 1);

    cpu->model = cpu_model_from_type(object_get_typename(OBJECT(first_cpu)));
    cpu->vendor = object_property_get_str(OBJECT(first_cpu), "vendor",
                                          &error_abort);
    cpu->features = list_features(cpu_has);
    return cpu;
}

strList *cp_cpu_settings(void)
{
    strList *list = NULL, **tail = &list;
    CPUX86State *env = cpu_env(first_cpu);

    for (FeatureWord w = 0; w < FEATURE_WORDS; w++) {
        for (int i = 0; i < 64; i++) {
            const char *name = feature_word_info[w].feat_names[i];
            const char *value = env->features[w] >> i & 1 ? "=on" : "=off";

            if (name && (env->user_features[w] >> i & 1)) {
                QAPI_LIST_APPEND(tail, g_strconcat(name, value, NULL));
            }
        }
    }
    return list;
}

void cp_cpu_warn_unportable(void)
{
    g_autoptr(strList) portables = list_features(portable);
    g_autoptr(CpCpu) cpu = cp_cpu_describe();
    g_autoptr(GString) flags = g_string_new(NULL);

    for (strList *l = cpu->features; l; l = l->next) {
        if (!cp_list_has(portables, l->value)) {
            g_string_append_printf(flags, ",-%s", l->value);
        }
    }
    if (kvm_enabled() && flags->len) {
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

    if (!same_vendor(first_cpu, machine->cpu) && kvm_enabled() && has_run) {
        error_setg(errp, "its CPU is of another vendor, which a VM that has "
                   "run under KVM cannot take on; use -load-cp, or start with "
                   "-cpu %s,vendor=%s", machine->cpu->model,
                   machine->cpu->vendor);
        return false;
    }
    for (strList *l = machine->cpu->features; l; l = l->next) {
        bool dispensable = tcg_enabled()
            ? g_strv_contains(fine_under_tcg, l->value)
            : crossing && g_strv_contains(fine_under_kvm, l->value);

        /*
         * This one only says that there are several AMD cores.  QEMU derives it
         * from the vendor and -smp, and KVM on an Intel host turns it off.
         */
        if (g_str_equal(l->value, "cmp-legacy")) {
            continue;
        }
        if (crossing && !cp_list_has(portables, l->value)) {
            g_string_append_printf(impossible, ",-%s", l->value);
        } else if (!cp_list_has(ours, l->value) && !dispensable) {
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

/*
 * KVM shows the host's vendor by default, and TCG shows AMD.  The guest has
 * chosen by it how to make system calls, and KVM emulates those of the vendor
 * that the guest sees.
 */
static void adopt_vendor(CPUState *cs, const CpCpu *saved)
{
    CPUX86State *env = cpu_env(cs);
    uint64_t *features = env->features;
    int ret;

    object_property_set_str(OBJECT(cs), "vendor", saved->vendor, NULL);
    features[FEAT_8000_0001_ECX] &= ~CPUID_EXT3_CMP_LEG;
    if (cp_list_has(saved->features, "cmp-legacy")) {
        features[FEAT_8000_0001_ECX] |= CPUID_EXT3_CMP_LEG;
    }
    features[FEAT_8000_0001_EDX] &= ~CPUID_EXT2_AMD_ALIASES;
    if (IS_AMD_CPU(env)) {
        features[FEAT_8000_0001_EDX] |= features[FEAT_1_EDX] &
                                        CPUID_EXT2_AMD_ALIASES;
    }
    ret = kvm_enabled() ? cp_kvm_rebuild_cpuid(cs) : 0;
    if (ret < 0) {
        warn_report("KVM refuses the checkpoint's CPU vendor (%s); start with "
                    "-cpu %s,vendor=%s", strerror(-ret), saved->model,
                    saved->vendor);
    }
}

/* The guest's programs must not see features that its kernel did not see. */
static void drop_other_features(CPUX86State *env, const CpCpu *saved)
{
    for (FeatureWord w = 0; w < FEATURE_WORDS; w++) {
        for (uint64_t left = env->features[w]; left; left &= left - 1) {
            const char *name = feature_word_info[w].feat_names[ctz64(left)];

            if (name && !cp_list_has(saved->features, name)) {
                env->features[w] &= ~(left & -left);
            }
        }
    }
}

void cp_cpu_adopt(const CpCpu *saved)
{
    CPUState *cs;

    CPU_FOREACH(cs) {
        if (!same_vendor(cs, saved)) {
            adopt_vendor(cs, saved);
        }
        if (tcg_enabled() &&
            object_dynamic_cast(OBJECT(cs), X86_CPU_TYPE_NAME("host"))) {
            drop_other_features(cpu_env(cs), saved);
        }
        if (tcg_enabled() && cp_list_has(saved->features, "x2apic")) {
            cpu_env(cs)->features[FEAT_1_ECX] |= CPUID_EXT_X2APIC;
        }
    }
}
