/*
 * The private KVM vCPU, and the monitor that is its ring 0
 *
 * SYSCALL is off, so user code never gets into ring 0 but through the IDT, on
 * the monitor's own stack.  A software KVM cannot turn it off; there it arrives
 * as a page fault at the address in LSTAR.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <linux/kvm.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "qemu/main-loop.h"
#include "qemu/memalign.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "sandbox.h"

/* The monitor sees the pool here. */
#define MONITOR_BASE 0xffffffff80000000ULL
#define POOL_MAX (1 * GiB)
#define POOL_MIN (32 * MiB)
#define LARGE_PAGE (2 * MiB)
/* Nothing is mapped here. */
#define SYSCALL_TARGET (MONITOR_BASE + POOL_MAX)

#define EXCEPTIONS 32
#define CPUID_ENTRIES 256
#define KERNEL_CS 0x10
#define KERNEL_SS 0x18
#define USER_SS 0x2b
#define USER_CS 0x33
#define TSS_SELECTOR 0x40
#define TSS_SIZE 104
#define TSS_RSP0 4
#define TSS_IO_MAP 102
#define OPCODE_HLT 0xf4
#define FLAGS_FIXED 2
/* An invalid operation is not masked, and has occurred. */
#define X87_CONTROL 0x037e
#define X87_STATUS 0x8081
#define SYNCED_REGS (KVM_SYNC_X86_REGS | KVM_SYNC_X86_SREGS)

typedef struct Frame {
    uint64_t error_code, rip, cs, rflags, rsp, ss;
} Frame;

/* The start of the pool */
typedef struct Monitor {
    uint64_t root[CP_TABLE_ENTRIES];
    uint64_t gigabytes[CP_TABLE_ENTRIES];
    uint64_t large_pages[CP_TABLE_ENTRIES];

    uint8_t handlers[EXCEPTIONS]; /* a HLT each */
    uint8_t forget[32];
    uint64_t idt[EXCEPTIONS][2];
    uint64_t gdt[TSS_SELECTOR / 8];
    uint8_t tss[TSS_SIZE];

    /* On pages of their own, since KVM watches those that have code. */
    uint64_t stale[CP_TABLE_ENTRIES] QEMU_ALIGNED(TARGET_PAGE_SIZE);
    uint8_t stack[TARGET_PAGE_SIZE - sizeof(Frame)];
    Frame frame;
} Monitor;

/*
 * Without EPT or NPT, KVM has copies of the page tables, and corrects them only
 * when the vCPU writes to the originals.  So it does that for each of the RCX
 * entries whose addresses are on its stack, and then flushes its TLB.
 */
static const uint8_t forget_code[] = {
    0xe3, 0x07,             /*    jrcxz 2f */
    0x58,                   /* 1: pop %rax */
    0x48, 0x83, 0x08, 0x00, /*    orq $0, (%rax) */
    0xe2, 0xf9,             /*    loop 1b */
    0x0f, 0x22, 0xda,       /* 2: mov %rdx, %cr3 */
    OPCODE_HLT,
};

/* The standard format of XSAVE, as far as AVX */
typedef union Vectors {
    struct {
        X86LegacyXSaveArea legacy;
        X86XSaveHeader header;
        XSaveAVX avx;
    };
    uint8_t size_for_kvm[sizeof(struct kvm_xsave)];
} Vectors;

struct CpSandbox {
    int kvm_fd, vm_fd, vcpu_fd;
    struct kvm_run *run;
    size_t run_size;
    struct kvm_sregs sregs;

    Monitor *pool;
    uint64_t pool_physical, pool_size, pool_used;

    const uint64_t *root; /* of the last run */
    unsigned stale; /* entries in the monitor's list */
    bool broken;

    timer_t timer;
    bool has_timer;
    int64_t timer_due; /* 0 if its signal has been taken */
};

static uint64_t monitor_address(const CpSandbox *box, const void *in_pool)
{
    return MONITOR_BASE + (in_pool - (void *)box->pool);
}

uint64_t cp_sandbox_physical(const CpSandbox *box, const void *in_pool)
{
    return box->pool_physical + (in_pool - (void *)box->pool);
}

void *cp_sandbox_host(const CpSandbox *box, uint64_t physical)
{
    return (void *)box->pool + (physical - box->pool_physical);
}

uint64_t cp_sandbox_pages_left(const CpSandbox *box)
{
    return (box->pool_size - box->pool_used) / TARGET_PAGE_SIZE;
}

void *cp_sandbox_page(CpSandbox *box)
{
    assert(cp_sandbox_pages_left(box));
    box->pool_used += TARGET_PAGE_SIZE;
    return (void *)box->pool + box->pool_used - TARGET_PAGE_SIZE;
}

uint64_t *cp_sandbox_root(CpSandbox *box)
{
    return memcpy(cp_sandbox_page(box), box->pool->root, TARGET_PAGE_SIZE);
}

static struct kvm_segment segment(uint16_t selector, bool code)
{
    return (struct kvm_segment) {
        .selector = selector, .dpl = selector & 3, .limit = UINT32_MAX,
        .type = code ? 11 : 3, .l = code, .db = !code,
        .present = 1, .s = 1, .g = 1,
    };
}

static void build_monitor(CpSandbox *box)
{
    const uint64_t kernel = PG_PRESENT_MASK | PG_RW_MASK | PG_ACCESSED_MASK;
    const uint64_t interrupt_gate = 0x8e;
    Monitor *m = box->pool;

    m->root[extract64(MONITOR_BASE, 39, 9)] =
        cp_sandbox_physical(box, m->gigabytes) | kernel;
    m->gigabytes[extract64(MONITOR_BASE, 30, 9)] =
        cp_sandbox_physical(box, m->large_pages) | kernel;
    for (uint64_t i = 0; i < box->pool_size / LARGE_PAGE; i++) {
        m->large_pages[i] = (box->pool_physical + i * LARGE_PAGE) | kernel |
                            PG_PSE_MASK | PG_DIRTY_MASK;
    }
    for (int i = 0; i < EXCEPTIONS; i++) {
        uint64_t at = monitor_address(box, &m->handlers[i]);

        m->handlers[i] = OPCODE_HLT;
        m->idt[i][0] = extract64(at, 0, 16) | KERNEL_CS << 16 |
                       interrupt_gate << 40 | extract64(at, 16, 16) << 48;
        m->idt[i][1] = at >> 32;
    }
    memcpy(m->forget, forget_code, sizeof(forget_code));
    m->gdt[KERNEL_CS / 8] = 0x00af9b000000ffff;
    m->gdt[KERNEL_SS / 8] = 0x00cf93000000ffff;
    m->gdt[USER_SS / 8] = 0x00cff3000000ffff;
    m->gdt[USER_CS / 8] = 0x00affb000000ffff;
    stq_le_p(m->tss + TSS_RSP0, monitor_address(box, m + 1));
    /* Past the segment's end, so that no port is open. */
    stw_le_p(m->tss + TSS_IO_MAP, UINT16_MAX);
    box->pool_used = sizeof(*m);
    box->root = m->root;

    box->sregs = (struct kvm_sregs) {
        .cr0 = CR0_PG_MASK | CR0_WP_MASK | CR0_NE_MASK | CR0_ET_MASK |
               CR0_MP_MASK | CR0_PE_MASK,
        .cr4 = CR4_PAE_MASK | CR4_OSFXSR_MASK | CR4_OSXMMEXCPT_MASK |
               CR4_OSXSAVE_MASK | CR4_TSD_MASK,
        .efer = MSR_EFER_LME | MSR_EFER_LMA | MSR_EFER_NXE,
        .idt = { monitor_address(box, m->idt), sizeof(m->idt) - 1 },
        .gdt = { monitor_address(box, m->gdt), sizeof(m->gdt) - 1 },
        .tr = { .base = monitor_address(box, m->tss), .limit = TSS_SIZE - 1,
                .selector = TSS_SELECTOR, .type = 11, .present = 1 },
        .ldt = { .unusable = 1 },
        .ds = segment(USER_SS, false), .es = segment(USER_SS, false),
        .fs = segment(USER_SS, false), .gs = segment(USER_SS, false),
    };
}

static int checked(int ret, const char *what, Error **errp)
{
    if (ret < 0) {
        error_setg_errno(errp, errno, "%s", what);
    }
    return ret;
}

#define KVM_CALL(fd, request, arg, errp) \
    checked(RETRY_ON_EINTR(ioctl(fd, request, arg)), #request " failed", errp)

static bool add_slot(CpSandbox *box, int slot, uint64_t physical, uint64_t size,
                     void *host, Error **errp)
{
    struct kvm_userspace_memory_region region = {
        .slot = slot, .guest_phys_addr = physical, .memory_size = size,
        .userspace_addr = (uintptr_t)host,
    };

    return !KVM_CALL(box->vm_fd, KVM_SET_USER_MEMORY_REGION, &region, errp);
}

static bool create_vm(CpSandbox *box, const CpGuestRam *ram, Error **errp)
{
    box->kvm_fd = checked(qemu_open_old("/dev/kvm", O_RDWR),
                          "there is no access to /dev/kvm", errp);
    if (box->kvm_fd < 0) {
        return false;
    }
    box->vm_fd = KVM_CALL(box->kvm_fd, KVM_CREATE_VM, 0, errp);
    if (box->vm_fd < 0) {
        return false;
    }
    for (unsigned i = 0; i < ram->count; i++) {
        const CpRamRange *r = &ram->ranges[i];

        if (!add_slot(box, i, r->physical, r->size, r->host, errp)) {
            return false;
        }
    }
    /* Twice the tables that all of RAM needs; and clear of the APIC's page. */
    box->pool_size = ROUND_UP(MIN(POOL_MIN + ram->offset_end / 256, POOL_MAX),
                              LARGE_PAGE);
    box->pool_physical = ROUND_UP(MAX(ram->physical_end, 4 * GiB), LARGE_PAGE);
    box->pool = qemu_anon_ram_alloc(box->pool_size, NULL, false, true);
    return !checked(box->pool ? 0 : -1, "there is no memory for it", errp) &&
           add_slot(box, ram->count, box->pool_physical, box->pool_size,
                    box->pool, errp);
}

static bool create_vcpu(CpSandbox *box, Error **errp)
{
    g_autofree struct kvm_cpuid2 *cpuid = g_malloc0(
        sizeof(*cpuid) + CPUID_ENTRIES * sizeof(cpuid->entries[0]));
    g_autofree struct kvm_msrs *msrs = g_malloc0(
        sizeof(*msrs) + sizeof(msrs->entries[0]));
    struct kvm_xcrs xcrs = {
        .nr_xcrs = 1,
        .xcrs[0].value = XSTATE_FP_MASK | XSTATE_SSE_MASK | XSTATE_YMM_MASK,
    };
    void *run;

    box->vcpu_fd = KVM_CALL(box->vm_fd, KVM_CREATE_VCPU, 0, errp);
    if (box->vcpu_fd < 0) {
        return false;
    }
    if ((ioctl(box->kvm_fd, KVM_CHECK_EXTENSION, KVM_CAP_SYNC_REGS) &
         SYNCED_REGS) != SYNCED_REGS) {
        error_setg(errp, "this KVM lacks KVM_CAP_SYNC_REGS");
        return false;
    }
    box->run_size = ioctl(box->kvm_fd, KVM_GET_VCPU_MMAP_SIZE, 0);
    run = mmap(NULL, box->run_size, PROT_READ | PROT_WRITE, MAP_SHARED,
               box->vcpu_fd, 0);
    if (checked(run == MAP_FAILED ? -1 : 0, "mmap of the vCPU failed", errp)) {
        return false;
    }
    box->run = run;
    box->run->kvm_valid_regs = SYNCED_REGS;

    cpuid->nent = CPUID_ENTRIES;
    msrs->nmsrs = 1;
    msrs->entries[0].index = MSR_LSTAR;
    msrs->entries[0].data = SYSCALL_TARGET;
    return !KVM_CALL(box->kvm_fd, KVM_GET_SUPPORTED_CPUID, cpuid, errp) &&
           !KVM_CALL(box->vcpu_fd, KVM_SET_CPUID2, cpuid, errp) &&
           !KVM_CALL(box->vcpu_fd, KVM_SET_XCRS, &xcrs, errp) &&
           KVM_CALL(box->vcpu_fd, KVM_SET_MSRS, msrs, errp) >= 0;
}

/* QEMU's threads block SIG_IPI, so it only ever makes KVM_RUN return. */
static bool create_timer(CpSandbox *box, Error **errp)
{
    struct sigevent event = {
        .sigev_notify = SIGEV_THREAD_ID,
        .sigev_signo = SIG_IPI,
        ._sigev_un._tid = qemu_get_thread_id(),
    };
    struct QEMU_PACKED {
        uint32_t size;
        uint64_t blocked;
    } mask = { sizeof(uint64_t), ~(1ULL << (SIG_IPI - 1)) };

    box->has_timer = !checked(timer_create(CLOCK_MONOTONIC, &event,
                                           &box->timer),
                              "there is no timer for it", errp);
    return box->has_timer &&
           !KVM_CALL(box->vcpu_fd, KVM_SET_SIGNAL_MASK, &mask, errp);
}

CpSandbox *cp_sandbox_new(const CpGuestRam *ram, Error **errp)
{
    g_autoptr(CpSandbox) box = g_new0(CpSandbox, 1);

    box->kvm_fd = box->vm_fd = box->vcpu_fd = -1;
    if (!create_vm(box, ram, errp) || !create_vcpu(box, errp) ||
        !create_timer(box, errp)) {
        return NULL;
    }
    build_monitor(box);
    return g_steal_pointer(&box);
}

void cp_sandbox_free(CpSandbox *box)
{
    const int fds[] = { box->vcpu_fd, box->vm_fd, box->kvm_fd };

    if (box->has_timer) {
        timer_delete(box->timer);
    }
    if (box->run) {
        munmap(box->run, box->run_size);
    }
    for (int i = 0; i < ARRAY_SIZE(fds); i++) {
        if (fds[i] >= 0) {
            close(fds[i]);
        }
    }
    if (box->pool) {
        qemu_anon_ram_free(box->pool, box->pool_size);
    }
    g_free(box);
}

bool cp_sandbox_put_vectors(CpSandbox *box, const CpUserState *state)
{
    Vectors v = {
        .legacy = { .fcw = X87_CONTROL, .fsw = X87_STATUS,
                    .mxcsr = state->mxcsr },
        .header.xstate_bv = XSTATE_FP_MASK | XSTATE_SSE_MASK,
    };

    memcpy(v.legacy.xmm_regs, state->xmm, sizeof(state->xmm));
    /* SSE code is slow on some CPUs while these count as in use. */
    if (!buffer_is_zero(state->ymm_high, sizeof(state->ymm_high))) {
        memcpy(v.avx.ymmh, state->ymm_high, sizeof(state->ymm_high));
        v.header.xstate_bv |= XSTATE_YMM_MASK;
    }
    return !ioctl(box->vcpu_fd, KVM_SET_XSAVE, &v);
}

bool cp_sandbox_get_vectors(CpSandbox *box, CpUserState *state)
{
    Vectors v;

    if (ioctl(box->vcpu_fd, KVM_GET_XSAVE, &v)) {
        return false;
    }
    state->mxcsr = (uint16_t)v.legacy.mxcsr;
    memcpy(state->xmm, v.legacy.xmm_regs, sizeof(state->xmm));
    memcpy(state->ymm_high, v.avx.ymmh, sizeof(state->ymm_high));
    return true;
}

static void arm_timer(CpSandbox *box, int64_t deadline)
{
    struct itimerspec due = { .it_value = {
        deadline / NANOSECONDS_PER_SECOND, deadline % NANOSECONDS_PER_SECOND
    } };

    /* Most runs end in a trap, and an early signal is cheaper than a call. */
    if (!box->timer_due || box->timer_due > deadline) {
        box->timer_due = deadline;
        timer_settime(box->timer, TIMER_ABSTIME, &due, NULL);
    }
}

/* Returns 0 or -errno. */
static int enter(CpSandbox *box)
{
    sigset_t set;
    int ret;

    /* A software KVM ignores the vCPU's CR4.TSD, and keeps the thread's. */
    prctl(PR_SET_TSC, PR_TSC_SIGSEGV);
    ret = ioctl(box->vcpu_fd, KVM_RUN, 0) ? -errno : 0;
    prctl(PR_SET_TSC, PR_TSC_ENABLE);
    if (ret == -EINTR) {
        sigemptyset(&set);
        sigaddset(&set, SIG_IPI);
        sigtimedwait(&set, NULL, &(struct timespec) {});
        box->timer_due = 0;
    }
    return ret;
}

static void set_mode(CpSandbox *box, bool user)
{
    struct kvm_sregs *sregs = &box->run->s.regs.sregs;

    *sregs = box->sregs;
    sregs->cs = segment(user ? USER_CS : KERNEL_CS, true);
    sregs->ss = segment(user ? USER_SS : KERNEL_SS, false);
    sregs->cr3 = cp_sandbox_physical(box, box->root);
    box->run->kvm_dirty_regs = SYNCED_REGS;
}

static void forget_stale(CpSandbox *box)
{
    struct kvm_regs *regs = &box->run->s.regs.regs;
    uint64_t start = monitor_address(box, box->pool->forget);
    int ret;

    *regs = (struct kvm_regs) {
        .rip = start, .rflags = FLAGS_FIXED, .rcx = box->stale,
        .rdx = cp_sandbox_physical(box, box->root),
        .rsp = monitor_address(box, box->pool->stale),
    };
    set_mode(box, false);
    do {
        ret = enter(box);
    } while (ret == -EINTR);
    box->broken |= ret || regs->rip != start + sizeof(forget_code);
    box->stale = 0;
}

bool cp_entry_revokes(uint64_t old, uint64_t new)
{
    return (old & PG_PRESENT_MASK) &&
           ((old ^ new) & PG_ADDRESS_MASK ||
            (old ^ PG_NX_MASK) & ~(new ^ PG_NX_MASK));
}

void cp_sandbox_set_entry(CpSandbox *box, uint64_t *entry, uint64_t value)
{
    bool revokes = cp_entry_revokes(*entry, value);

    *entry = value;
    if (revokes) {
        box->pool->stale[box->stale++] = monitor_address(box, entry);
    }
    if (box->stale == ARRAY_SIZE(box->pool->stale)) {
        forget_stale(box);
    }
}

/* KVM has its own order of the registers. */
#define FOR_EACH_REGISTER(X) \
    X(R_EAX, rax) X(R_ECX, rcx) X(R_EDX, rdx) X(R_EBX, rbx) X(R_ESP, rsp) \
    X(R_EBP, rbp) X(R_ESI, rsi) X(R_EDI, rdi) X(R_R8, r8) X(R_R9, r9) \
    X(R_R10, r10) X(R_R11, r11) X(R_R12, r12) X(R_R13, r13) X(R_R14, r14) \
    X(R_R15, r15)
#define PUT_REGISTER(index, name) regs->name = state->regs[index];
#define GET_REGISTER(index, name) state->regs[index] = regs->name;

static void put_registers(CpSandbox *box, const CpUserState *state)
{
    struct kvm_regs *regs = &box->run->s.regs.regs;

    FOR_EACH_REGISTER(PUT_REGISTER)
    regs->rip = state->pc;
    regs->rflags = state->flags | FLAGS_FIXED;
    box->sregs.fs.base = state->fs_base;
    box->sregs.gs.base = state->gs_base;
    set_mode(box, true);
}

static void get_registers(const CpSandbox *box, CpUserState *state)
{
    const struct kvm_regs *regs = &box->run->s.regs.regs;

    FOR_EACH_REGISTER(GET_REGISTER)
    state->pc = regs->rip;
    state->flags = regs->rflags & CP_USER_FLAGS;
}

/* Is it in user code, and not on its way to the monitor? */
static bool in_user_code(const CpSandbox *box)
{
    const struct kvm_sync_regs *now = &box->run->s.regs;
    struct kvm_vcpu_events events;

    return now->sregs.ss.dpl == 3 && now->regs.rip != SYSCALL_TARGET &&
           !ioctl(box->vcpu_fd, KVM_GET_VCPU_EVENTS, &events) &&
           !events.exception.injected && !events.exception.pending;
}

static CpExit read_trap(const CpSandbox *box, CpUserState *state)
{
    const Frame *frame = &box->pool->frame;
    uint64_t vector = state->pc - 1 - monitor_address(box, box->pool->handlers);

    if (vector >= EXCEPTIONS) {
        return (CpExit) { CP_EXIT_LOST };
    }
    state->pc = frame->rip;
    state->regs[R_ESP] = frame->rsp;
    state->flags = frame->rflags & CP_USER_FLAGS;
    if (state->pc == SYSCALL_TARGET) {
        state->pc = state->regs[R_ECX] - 2;
        return (CpExit) { CP_EXIT_SYSCALL };
    }
    return (CpExit) {
        .reason = CP_EXIT_EXCEPTION,
        .vector = vector,
        .address = box->run->s.regs.sregs.cr2,
        .error_code = frame->error_code,
    };
}

void cp_sandbox_switch(CpSandbox *box, const uint64_t *root)
{
    if (box->stale || root != box->root) {
        box->root = root;
        forget_stale(box);
    }
}

CpExit cp_sandbox_run(CpSandbox *box, CpUserState *state, int64_t deadline)
{
    int ret;

    cp_sandbox_switch(box, box->root);
    if (box->broken) {
        return (CpExit) { CP_EXIT_REFUSED };
    }
    put_registers(box, state);
    arm_timer(box, deadline);
    while ((ret = enter(box)) == -EINTR) {
        int64_t now = get_clock();

        if (now >= deadline && in_user_code(box)) {
            get_registers(box, state);
            return (CpExit) { CP_EXIT_DEADLINE };
        }
        arm_timer(box, MAX(deadline, now + SCALE_MS));
    }
    get_registers(box, state);
    if (!ret && box->run->exit_reason == KVM_EXIT_HLT) {
        return read_trap(box, state);
    }
    box->broken = true;
    return (CpExit) { in_user_code(box) ? CP_EXIT_REFUSED : CP_EXIT_LOST };
}
