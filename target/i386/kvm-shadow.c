/*
 * KVM's copies of the guest's page tables
 *
 * Without EPT or NPT, and for the guests of a guest, the processor walks shadow
 * tables that KVM derives from the guest's.  KVM keeps them right by trapping
 * the guest's writes, so it never learns that a load has replaced a table, and
 * a flush of the TLB does not make it look.  No ioctl is meant to drop them,
 * but deleting any memory slot drops them all (KVM_X86_QUIRK_SLOT_ZAP_ALL,
 * which QEMU leaves on).
 *
 * That also costs the guest a fault for each page that it touches next, which
 * halves the rate of rollbacks.  So it is left out if KVM's statistics show
 * that it has made no shadow table, or if no word has changed that could be an
 * entry.  Few words look like a 64-bit entry, but most pages have one that
 * looks like a 32-bit entry, so that second test needs proof that the guest has
 * stayed in long mode.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <linux/kvm.h>
#include "cp/accel/kvm/slots.h"
#include "hw/boards.h"
#include "qapi/error.h"
#include "system/kvm.h"
#include "x86.h"

/*
 * The way from 32-bit paging to long mode flushes the TLB twice, as CR0.PG is
 * cleared and as CR4.PAE is set.  The registers of a load flush it once more.
 */
#define FLUSHES_OF_A_MODE_CHANGE 3

static struct {
    int vm_fd;
    /* Offsets in the VM's and the vCPUs' statistics; 0 before Linux 5.14 */
    off_t tables_at;
    off_t flushes_at;

    uint64_t tables; /* how many KVM had ever made, as of the last drop */
    uint64_t *flushes; /* of each vCPU, as of the last load */
} stats;

static off_t find_stat(int fd, const char *name)
{
    struct kvm_stats_header header;
    g_autofree struct kvm_stats_desc *desc = NULL;
    ssize_t size;

    if (pread(fd, &header, sizeof(header), 0) != sizeof(header)) {
        return 0;
    }
    size = sizeof(*desc) + header.name_size;
    desc = g_malloc(size);
    for (uint32_t i = 0; i < header.num_desc; i++) {
        if (pread(fd, desc, size, header.desc_offset + i * size) == size &&
            g_str_equal(desc->name, name)) {
            return header.data_offset + desc->offset;
        }
    }
    return 0;
}

static bool read_stat(int fd, off_t at, uint64_t *value)
{
    return at && pread(fd, value, sizeof(*value), at) == sizeof(*value);
}

static void open_stats(void)
{
    stats.vm_fd = kvm_vm_ioctl(kvm_state, KVM_GET_STATS_FD, NULL);
    stats.tables_at = find_stat(stats.vm_fd, "mmu_cache_miss");
    /* This came with Linux 6.8; older ones do not count all three flushes. */
    if (kvm_check_extension(kvm_state, KVM_CAP_USER_MEMORY2)) {
        stats.flushes_at = find_stat(first_cpu->kvm_vcpu_stats_fd, "tlb_flush");
    }
    stats.flushes = g_new0(uint64_t, current_machine->smp.max_cpus);
}

/* Since the last load.  SMM and nested guests have page tables of their own. */
static bool stayed_in_long_mode(CPUState *cpu)
{
    CPUX86State *env = cpu_env(cpu);
    uint64_t *flushes = &stats.flushes[cpu->cpu_index], before = *flushes;

    return read_stat(cpu->kvm_vcpu_stats_fd, stats.flushes_at, flushes) &&
           *flushes - before < FLUSHES_OF_A_MODE_CHANGE &&
           (env->hflags & HF_LMA_MASK) && !env->msr_smi_count &&
           !cpu_has_vmx(env) && !cpu_has_svm(env);
}

CpShadows cp_shadow_survey(void)
{
    bool long_mode = true;
    uint64_t tables;
    CPUState *cpu;

    if (!kvm_enabled()) {
        return CP_SHADOWS_NONE;
    }
    if (!stats.flushes) {
        open_stats();
    }
    CPU_FOREACH(cpu) {
        long_mode &= stayed_in_long_mode(cpu);
    }
    if (read_stat(stats.vm_fd, stats.tables_at, &tables) &&
        tables == stats.tables) {
        return CP_SHADOWS_NONE;
    }
    return long_mode ? CP_SHADOWS_KNOWN : CP_SHADOWS_ANY;
}

/* KVM copies only entries that are present and valid, and marks them used. */
bool cp_shadow_outdated(const void *before, const void *after, size_t size)
{
    const uint64_t used = PG_PRESENT_MASK | PG_ACCESSED_MASK;
    uint64_t mask = used | (PG_ADDRESS_MASK &
                            -(1ULL << X86_CPU(first_cpu)->phys_bits));

    for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
        uint64_t old = ldq_le_p(before + at);

        if ((old & mask) == used && old != ldq_le_p(after + at)) {
            return true;
        }
    }
    return false;
}

bool cp_shadow_drop(Error **errp)
{
    /* KVM has slots of its own below 4 GiB. */
    int ret = cp_kvm_add_and_delete_slot(4 * GiB);

    if (ret < 0) {
        error_setg(errp, "KVM has refused the memory slot that it takes to "
                   "drop its page tables (%s); load in a new process",
                   strerror(-ret));
        return false;
    }
    read_stat(stats.vm_fd, stats.tables_at, &stats.tables);
    return true;
}
