/*
 * Measuring what KVM's dirty log costs a guest for each page
 *
 * That ranges from almost nothing, where the CPU logs writes itself, to tens of
 * microseconds under a software or nested KVM, and KVM does not tell which.  So
 * a tiny VM of our own writes to some pages with and without their protection.
 * It runs in ring 3, which is the only one that a software KVM runs natively.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <linux/kvm.h>
#include <sys/ioctl.h>
#include "qemu/timer.h"
#include "qemu/units.h"
#include "system/kvm.h"
#include "trace/trace-cp.h"
#include "x86.h"

/* The answer if the host will not run another VM */
#define GUESS_NS 3000
#define PAGES 128
#define ROUNDS 5
#define CPUID_ENTRIES 256
#define USER_SS 0x2b
#define USER_CS 0x33

/* All of the VM's memory, which one large page maps from address 0 */
typedef struct Memory {
    uint64_t tables[3][4 * KiB / sizeof(uint64_t)];
    uint8_t code[4 * KiB];
    uint8_t pages[PAGES][4 * KiB];
} Memory;

/* It writes from RBX up to RDX, where no memory is, so KVM_RUN returns. */
static const uint8_t code[] = {
    0x89, 0xd8,                   /* 1: mov %ebx, %eax */
    0x88, 0x00,                   /* 2: mov %al, (%rax) */
    0x05, 0x00, 0x10, 0x00, 0x00, /*    add $4096, %eax */
    0x39, 0xd0,                   /*    cmp %edx, %eax */
    0x76, 0xf5,                   /*    jbe 2b */
    0xeb, 0xf1,                   /*    jmp 1b */
};

static bool add_memory(int vm, Memory *memory)
{
    const uint64_t flags = PG_PRESENT_MASK | PG_RW_MASK | PG_USER_MASK |
                           PG_ACCESSED_MASK;

    memory->tables[0][0] = offsetof(Memory, tables[1]) | flags;
    memory->tables[1][0] = offsetof(Memory, tables[2]) | flags;
    memory->tables[2][0] = flags | PG_PSE_MASK | PG_DIRTY_MASK;
    memcpy(memory->code, code, sizeof(code));
    return !ioctl(vm, KVM_SET_USER_MEMORY_REGION,
                  &(struct kvm_userspace_memory_region) {
                      .flags = KVM_MEM_LOG_DIRTY_PAGES,
                      .memory_size = sizeof(*memory),
                      .userspace_addr = (uintptr_t)memory,
                  });
}

static bool enter_long_mode(int vcpu)
{
    g_autofree struct kvm_cpuid2 *cpuid = g_malloc0(
        sizeof(*cpuid) + CPUID_ENTRIES * sizeof(cpuid->entries[0]));
    const struct kvm_segment data = {
        .selector = USER_SS, .limit = UINT32_MAX, .type = 3, .dpl = 3,
        .present = 1, .s = 1, .g = 1, .db = 1,
    };
    struct kvm_sregs sregs = {
        .cs = { .selector = USER_CS, .limit = UINT32_MAX, .type = 11, .dpl = 3,
                .present = 1, .s = 1, .g = 1, .l = 1 },
        .ss = data, .ds = data, .es = data, .fs = data, .gs = data,
        .tr = { .type = 11, .present = 1 },
        .ldt = { .unusable = 1 },
        .cr0 = CR0_PG_MASK | CR0_NE_MASK | CR0_ET_MASK | CR0_PE_MASK,
        .cr4 = CR4_PAE_MASK,
        .efer = MSR_EFER_LME | MSR_EFER_LMA,
    };
    struct kvm_regs regs = {
        .rip = offsetof(Memory, code),
        .rbx = offsetof(Memory, pages),
        .rdx = sizeof(Memory),
        .rflags = 2 | IF_MASK,
    };

    cpuid->nent = CPUID_ENTRIES;
    return !kvm_ioctl(kvm_state, KVM_GET_SUPPORTED_CPUID, cpuid) &&
           !ioctl(vcpu, KVM_SET_CPUID2, cpuid) &&
           !ioctl(vcpu, KVM_SET_SREGS, &sregs) &&
           !ioctl(vcpu, KVM_SET_REGS, &regs);
}

/* Have it write to each page once, and lower *@least_ns to that time. */
static bool run(int vcpu, int64_t *least_ns)
{
    int64_t start = get_clock();
    bool ok = !ioctl(vcpu, KVM_RUN, 0);

    *least_ns = MIN(*least_ns, get_clock() - start);
    return ok;
}

/* Reading the log protects the pages again.  It shows that the code has run. */
static bool protect(int vm)
{
    DECLARE_BITMAP(dirty, sizeof(Memory) / (4 * KiB)) = {};

    return !ioctl(vm, KVM_GET_DIRTY_LOG,
                  &(struct kvm_dirty_log) { .dirty_bitmap = dirty }) &&
           bitmap_count_one(dirty, sizeof(Memory) / (4 * KiB)) >= PAGES;
}

static int64_t measure(void)
{
    Memory *memory = qemu_anon_ram_alloc(sizeof(Memory), NULL, false, false);
    int vm = kvm_ioctl(kvm_state, KVM_CREATE_VM, NULL);
    int vcpu = ioctl(vm, KVM_CREATE_VCPU, 0);
    int64_t logged_ns = INT64_MAX, plain_ns = INT64_MAX, ns;
    bool ok = memory && add_memory(vm, memory) && enter_long_mode(vcpu);

    for (int i = 0; ok && i < ROUNDS; i++) {
        ok = run(vcpu, &logged_ns) && run(vcpu, &plain_ns) && protect(vm);
    }
    close(vcpu);
    close(vm);
    if (memory) {
        qemu_anon_ram_free(memory, sizeof(Memory));
    }
    ns = ok ? MAX((logged_ns - plain_ns) / PAGES, 1) : GUESS_NS;
    trace_cp_fault_cost(ns, ok);
    return ns;
}

int64_t cp_kvm_fault_ns(void)
{
    static gsize ns;

    if (g_once_init_enter(&ns)) {
        g_once_init_leave(&ns, measure());
    }
    return ns;
}
