/*
 * Recording a stretch
 *
 * A page fault in the sandbox is tried on TCG's own walk of the guest's tables,
 * which sets the bits that a replay's will.  If that succeeds, the mirror was
 * only behind, and the stretch goes on.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/accel/timers.h"
#include "exec/exec-all.h"
#include "hw/boards.h"
#include "insn.h"
#include "loop.h"
#include "qapi/error.h"
#include "qemu/timer.h"
#include "stretch.h"
#include "system/replay.h"
#include "system/runstate.h"
#include "replay/replay-internal.h"
#include "trace/trace-cp.h"
#include "written.h"

/* A stretch lasts this many times as long as its landmark is likely to take. */
#define LANDMARK_SHARE 8
/* The guest's timers wait for its end, and the ACPI timer wraps after 4.7 s. */
#define LONGEST_NS NANOSECONDS_PER_SECOND
/* One that the host has held up goes on, if it has this much time left. */
#define SHORTEST_REST_NS (200 * SCALE_US)
/* No instruction needs more pages. */
#define FAULTS_PER_INSTRUCTION 8
/* A program that rewrites its code more often than this is faster in TCG. */
#define CODE_CHANGES_MAX 8
/* A trip's cost varies with the host's load, so an empty one is timed often. */
#define TIME_TRIP_EVERY 32

#define OPCODE_RDTSC 0x0f31
#define OPCODE_PAUSE 0xf390

struct CpRunner {
    CpGuestRam ram;
    CpIsa isa;
    CpSandbox *box;
    CpCode *code;
    CpMirrors *mirrors;
    CpCopies *copies;
    CpLandmark mark;
    int64_t landmark_ns; /* what the last one with memory took */
    int64_t trip_ns; /* what going into the sandbox and back takes of late */
    unsigned stretches;
};

/* A stretch in progress */
typedef struct Run {
    CpRunner *runner;
    CPUX86State *env;
    CpPaging paging;
    CpUserState state;
    CpStretch *stretch;
    int64_t end; /* by thread_clock() */
    int64_t deadline; /* the same by get_clock(), if the thread keeps its CPU */
    uint64_t code_changes; /* at its start */
    bool in_copy; /* of a loop, and to its end; @state has the guest's pc */
    bool walked; /* TCG's TLB may have entries again */

    /* The registers at the last fault, and how many have had them */
    uint64_t fault_pc, fault_regs[CPU_NB_REGS];
    int faults;
} Run;

typedef enum Verdict {
    GO_ON,
    /* The registers are a landmark: they would have ended it any time. */
    END_AT_FAULT,
    END_IN_STRING_FAULT,
    END_AT_TRAP,
    END_AT_SYSCALL,
    /* They are not. */
    END_ANYWHERE,
} Verdict;

/* What else the host runs should change neither the guest's time nor a plan. */
static int64_t thread_clock(void)
{
    struct timespec now;

    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * NANOSECONDS_PER_SECOND + now.tv_nsec;
}

/* Read once, since CPUID is slow on a host that is itself a VM. */
static CpIsa host_isa(void)
{
    static CpIsa isa;

    if (!isa.leaf1_edx) {
        host_cpuid(1, 0, NULL, NULL, &isa.leaf1_ecx, &isa.leaf1_edx);
        host_cpuid(7, 0, NULL, &isa.leaf7_ebx, &isa.leaf7_ecx, NULL);
        host_cpuid(0x80000001, 0, NULL, NULL, &isa.ext1_ecx, NULL);
    }
    return isa;
}

bool cp_runner_check_host(Error **errp)
{
    CpIsa host = host_isa();

    if (!(host.leaf1_ecx & CPUID_EXT_AVX) ||
        !(host.leaf7_ebx & CPUID_7_0_EBX_BMI1) ||
        !(host.ext1_ecx & CPUID_EXT3_ABM)) {
        error_setg(errp, "the host's CPU lacks AVX, BMI1 or LZCNT");
        return false;
    }
    return true;
}

static CpIsa common_isa(const CPUX86State *env, bool x87_traps)
{
    CpIsa host = host_isa();

    return (CpIsa) {
        .leaf1_edx = host.leaf1_edx & env->features[FEAT_1_EDX],
        .leaf1_ecx = host.leaf1_ecx & env->features[FEAT_1_ECX] &
                     ~(env->hflags & HF_AVX_EN_MASK ? 0 : CPUID_EXT_AVX),
        .leaf7_ebx = host.leaf7_ebx & env->features[FEAT_7_0_EBX],
        .leaf7_ecx = host.leaf7_ecx & env->features[FEAT_7_0_ECX],
        .ext1_ecx = host.ext1_ecx & env->features[FEAT_8000_0001_ECX],
        .x87_traps = x87_traps,
    };
}

CpRunner *cp_runner_new(const CPUX86State *env, bool x87_traps, Error **errp)
{
    CpRunner *r = g_new0(CpRunner, 1);

    cp_guest_ram_init(&r->ram);
    r->box = cp_sandbox_new(&r->ram, errp);
    if (!r->box) {
        cp_guest_ram_clear(&r->ram);
        g_free(r);
        return NULL;
    }
    r->isa = common_isa(env, x87_traps);
    r->code = cp_code_new(&r->ram, &r->isa);
    r->mirrors = cp_mirrors_new(r->box, &r->ram, r->code);
    r->copies = cp_copies_new();
    cp_landmark_init(&r->mark);
    return r;
}

void cp_runner_free(CpRunner *r)
{
    cp_landmark_clear(&r->mark);
    g_free(r->copies);
    cp_mirrors_free(r->mirrors);
    cp_code_free(r->code);
    cp_sandbox_free(r->box);
    cp_guest_ram_clear(&r->ram);
    g_free(r);
}

void cp_runner_log_dirty(CpRunner *r)
{
    cp_mirrors_log_dirty(r->mirrors);
}

bool cp_stretch_possible(CPUState *cpu)
{
    const uint32_t needed = HF_CPL_MASK | HF_CS64_MASK | HF_OSFXSR_MASK;
    const uint32_t barred = HF_INHIBIT_IRQ_MASK | HF_TS_MASK | HF_EM_MASK |
                            HF_SMM_MASK | HF_GUEST_MASK | HF_MPX_EN_MASK;
    const CPUX86State *env = cpu_env(cpu);
    bool debugged = cpu->singlestep_enabled || env->eflags & TF_MASK ||
                    !QTAILQ_EMPTY(&cpu->breakpoints) ||
                    !QTAILQ_EMPTY(&cpu->watchpoints);

    return (env->hflags & (needed | barred)) == needed && !debugged &&
           env->a20_mask == -1 && env->efer & MSR_EFER_SCE &&
           env->mxcsr <= UINT16_MAX &&
           (env->eip | env->segs[R_FS].base | env->segs[R_GS].base) <
           CP_USER_END;
}

bool cp_runner_fits(CpRunner *r, const CPUX86State *env)
{
    CpPaging paging = cp_paging_get(env);
    CpIsa isa = common_isa(env, r->isa.x87_traps);

    return !memcmp(&isa, &r->isa, sizeof(isa)) &&
           cp_guest_ram_is_current(&r->ram) &&
           cp_mirrors_have_room(r->mirrors, &paging);
}

/* Where the page at @address is in QEMU's RAM, if user code has it. */
static ram_addr_t ram_page(const CpRunner *r, const CpPaging *paging,
                           uint64_t address)
{
    uint64_t entry = cp_paging_look_up(paging, &r->ram, address);

    return entry ? cp_guest_ram_offset(&r->ram, entry & PG_ADDRESS_MASK)
                 : RAM_ADDR_INVALID;
}

bool cp_runner_on_refused_page(const CpRunner *r, const CPUX86State *env)
{
    CpPaging paging = cp_paging_get(env);
    ram_addr_t page = ram_page(r, &paging, env->eip);

    return page != RAM_ADDR_INVALID && cp_code_is_refused(r->code, page);
}

static const uint8_t *code_at(const Run *run, uint64_t address)
{
    const CpGuestRam *ram = &run->runner->ram;
    uint64_t entry = cp_paging_look_up(&run->paging, ram, address);

    return cp_entry_is_code(entry)
           ? cp_guest_ram_host(ram, entry & PG_ADDRESS_MASK, 1) : NULL;
}

static uint8_t byte_at(const Run *run, uint64_t address)
{
    const uint8_t *page = code_at(run, address);

    return page ? page[address & ~TARGET_PAGE_MASK] : 0;
}

static uint16_t word_at(const Run *run, uint64_t address)
{
    return byte_at(run, address) << 8 | byte_at(run, address + 1);
}

static bool scan(Run *run, uint64_t address,
                 bool (*how)(CpCode *, const CpCodePage *))
{
    uint64_t entry = run->state.pc - (address & TARGET_PAGE_MASK);
    CpCodePage page = {
        .offset = ram_page(run->runner, &run->paging, address),
        .before = code_at(run, address - TARGET_PAGE_SIZE),
        .data = code_at(run, address),
        .after = code_at(run, address + TARGET_PAGE_SIZE),
        .entry = entry < TARGET_PAGE_SIZE ? entry : -1,
    };

    return page.data && how(run->runner->code, &page);
}

static bool in_string_instruction(const Run *run)
{
    bool repeated = false;

    for (int i = 0; i < CP_INSN_MAX; i++) {
        switch (byte_at(run, run->state.pc + i)) {
        case 0xf2 ... 0xf3:
            repeated = true;
            break;
        case 0x26: case 0x2e: case 0x36: case 0x3e:
        case 0x40 ... 0x4f:
        case 0x64 ... 0x67:
            break;
        case 0xa4 ... 0xa7:
        case 0xaa ... 0xaf:
            return repeated;
        default:
            return false;
        }
    }
    return false;
}

/* A CPU that copies in blocks may stop short of the element that faults. */
static bool stopped_short(const Run *run, uint64_t address)
{
    return address != run->state.regs[R_EDI] &&
           address != run->state.regs[R_ESI] && in_string_instruction(run);
}

static bool makes_no_progress(Run *run)
{
    const CpUserState *now = &run->state;

    if (run->fault_pc != now->pc ||
        memcmp(run->fault_regs, now->regs, sizeof(now->regs))) {
        run->fault_pc = now->pc;
        memcpy(run->fault_regs, now->regs, sizeof(now->regs));
        run->faults = 0;
    }
    return ++run->faults > FAULTS_PER_INSTRUCTION ||
           cp_code_changes(run->runner->code) - run->code_changes >
           CODE_CHANGES_MAX;
}

static Verdict page_fault(Run *run, uint64_t address, uint32_t error_code)
{
    MMUAccessType access = error_code & PG_ERROR_I_D_MASK ? MMU_INST_FETCH :
                           error_code & PG_ERROR_W_MASK ? MMU_DATA_STORE
                                                        : MMU_DATA_LOAD;
    CpRunner *r = run->runner;
    ram_addr_t page;
    void *host;

    run->walked = true;
    if (probe_access_flags(run->env, address, 1, access, MMU_USER64_IDX, true,
                           &host, 0) & TLB_INVALID_MASK) {
        return access != MMU_INST_FETCH && stopped_short(run, address)
               ? END_IN_STRING_FAULT : END_AT_FAULT;
    }
    page = ram_page(r, &run->paging, address);
    if (page == RAM_ADDR_INVALID || makes_no_progress(run) ||
        !cp_mirrors_have_room(r->mirrors, &run->paging)) {
        return END_ANYWHERE;
    }
    if (access == MMU_INST_FETCH) {
        run->stretch->new_code += scan(run, address, cp_code_scan);
        /* Its code may run on into the next page, whose start was a guess. */
        scan(run, address + TARGET_PAGE_SIZE, cp_code_improve_scan);
        return !cp_code_is_refused(r->code, page) &&
               cp_entry_is_code(cp_mirrors_refresh(r->mirrors, address))
               ? GO_ON : END_AT_TRAP;
    }
    if (access == MMU_DATA_STORE) {
        /* No mapping lets an instruction write to its own page. */
        if (page == ram_page(r, &run->paging, run->state.pc)) {
            return END_ANYWHERE;
        }
        cp_code_release(page);
    }
    cp_mirrors_refresh(r->mirrors, address);
    return GO_ON;
}

/* It may wait for another vCPU, whose turn only TCG's PAUSE can bring on. */
static void leave_spinning_to_tcg(Run *run)
{
    uint64_t pc = run->state.pc;

    if (current_machine->smp.max_cpus > 1 &&
        word_at(run, pc - 2) == OPCODE_PAUSE) {
        cp_code_refuse(run->runner->code,
                       ram_page(run->runner, &run->paging, pc - 2));
    }
}

static Verdict deadline_passed(Run *run)
{
    int64_t left = run->end - thread_clock();

    if (left > SHORTEST_REST_NS) {
        run->deadline = get_clock() + left;
        return GO_ON;
    }
    leave_spinning_to_tcg(run);
    return END_ANYWHERE;
}

static Verdict judge(Run *run, const CpExit *exit)
{
    if (exit->reason == CP_EXIT_DEADLINE) {
        return deadline_passed(run);
    }
    if (exit->reason != CP_EXIT_EXCEPTION) {
        return exit->reason == CP_EXIT_SYSCALL ? END_AT_SYSCALL : END_ANYWHERE;
    }
    switch (exit->vector) {
    case EXCP0E_PAGE:
        /* A branch has left the copy, or the guest wants its region. */
        if (run->in_copy && exit->address < CP_REGION_SIZE) {
            return END_ANYWHERE;
        }
        return page_fault(run, exit->address, exit->error_code);
    case EXCP06_ILLOP:
    case EXCP10_COPR:
        return END_AT_TRAP;
    case EXCP0D_GPF:
        return word_at(run, run->state.pc) == OPCODE_RDTSC ? END_AT_TRAP
                                                           : END_ANYWHERE;
    case EXCP01_DB:
    case EXCP03_INT3:
    case EXCP04_INTO:
        /* These come after their instruction, which TCG has yet to run. */
        run->state.pc -= byte_at(run, run->state.pc - 1) == exit->vector ? 2
                                                                         : 1;
        return END_AT_TRAP;
    default:
        return END_ANYWHERE;
    }
}

static bool enter_copy(Run *run)
{
    uint64_t pc = run->state.pc;
    const uint8_t *page = code_at(run, pc);
    uint8_t *copy = cp_mirrors_map_spare(run->runner->mirrors);

    run->in_copy = page && copy &&
        cp_copy_loop(&run->runner->isa, page, pc & ~TARGET_PAGE_MASK,
                     (pc & TARGET_PAGE_MASK) - CP_SPARE_PAGE, copy);
    return run->in_copy;
}

static CpExit take_trip(Run *run)
{
    uint64_t *pc = &run->state.pc, page = *pc & TARGET_PAGE_MASK;
    CpExit exit;

    if (run->in_copy) {
        *pc = CP_SPARE_PAGE | (*pc & ~TARGET_PAGE_MASK);
    }
    exit = cp_sandbox_run(run->runner->box, &run->state, run->deadline);
    if (run->in_copy) {
        *pc = page | (*pc & ~TARGET_PAGE_MASK);
    }
    return exit;
}

static void make_landmark(Run *run, Verdict verdict)
{
    static const CpStretchEnd ends[] = {
        [END_AT_FAULT] = CP_AT_FAULT,
        [END_IN_STRING_FAULT] = CP_AT_ANY,
        [END_AT_TRAP] = CP_AT_TRAP,
        [END_AT_SYSCALL] = CP_AT_SYSCALL,
        [END_ANYWHERE] = CP_AT_ANY,
    };
    CpRunner *r = run->runner;
    CpLandmark *mark = &r->mark;
    /* Then another instruction may have been at this address before. */
    bool rewritten = cp_code_changes(r->code) != run->code_changes;

    mark->end = ends[verdict];
    mark->pc = run->state.pc;
    memcpy(mark->regs, run->state.regs, sizeof(mark->regs));
    mark->vectors = cp_vectors_hash(run->env);
    mark->flags = run->state.flags;
    mark->mxcsr = run->state.mxcsr;
    g_array_set_size(mark->words, 0);
    g_array_set_size(mark->pages, 0);
    if (verdict == END_ANYWHERE || (rewritten && verdict >= END_AT_TRAP)) {
        int64_t start = thread_clock();

        cp_describe_written(mark, r->mirrors, &r->ram, r->copies);
        r->landmark_ns = thread_clock() - start;
    }
}

static void time_a_trip(CpRunner *r, int64_t deadline)
{
    CpUserState nowhere = { .pc = CP_NOWHERE };
    int64_t start = thread_clock(), ns;

    cp_sandbox_run(r->box, &nowhere, deadline);
    ns = thread_clock() - start;
    r->trip_ns = r->trip_ns ? (3 * r->trip_ns + MIN(ns, 2 * r->trip_ns)) / 4
                            : ns;
}

bool cp_runner_run(CpRunner *r, CPUState *cpu, int64_t ns, CpStretch *stretch,
                   Error **errp)
{
    int64_t start = thread_clock();
    int64_t length = CLAMP(r->landmark_ns * LANDMARK_SHARE, ns, LONGEST_NS);
    Run run = {
        .end = start + length,
        .deadline = get_clock() + length,
        .runner = r,
        .env = cpu_env(cpu),
        .paging = cp_paging_get(cpu_env(cpu)),
        .stretch = stretch,
        .code_changes = cp_code_changes(r->code),
    };
    bool refused = cp_runner_on_refused_page(r, cpu_env(cpu));
    Verdict verdict;
    int trips = 0;
    CpExit exit;

    *stretch = (CpStretch) {};
    cp_user_state_get(run.env, &run.state);
    if (!cp_sandbox_put_vectors(r->box, &run.state)) {
        error_setg(errp, "KVM has refused the vector registers");
        return false;
    }
    cp_forget_user_pages(cpu);
    cp_sandbox_switch(r->box, cp_mirrors_enter(r->mirrors, &run.paging));
    if (r->stretches++ % TIME_TRIP_EVERY == 0) {
        time_a_trip(r, run.deadline);
    }
    do {
        int64_t entered = thread_clock();

        exit = take_trip(&run);
        stretch->native_ns += thread_clock() - entered - r->trip_ns;
        trips++;
        verdict = judge(&run, &exit);
        if (verdict == END_AT_TRAP && trips == 1 && refused &&
            enter_copy(&run)) {
            verdict = GO_ON;
        }
    } while (verdict == GO_ON);

    if (exit.reason == CP_EXIT_LOST ||
        !cp_sandbox_get_vectors(r->box, &run.state)) {
        cp_mirrors_leave(r->mirrors);
        qemu_system_vmstop_request_prepare();
        qemu_system_vmstop_request(RUN_STATE_INTERNAL_ERROR);
        cpu_pause(cpu);
        error_setg(errp, "KVM has lost the guest's registers");
        return false;
    }
    cp_user_state_put(run.env, &run.state);
    make_landmark(&run, verdict);
    cp_mirrors_leave(r->mirrors);
    if (run.walked) {
        cp_forget_user_pages(cpu);
    }
    stretch->trip_ns = r->trip_ns;
    stretch->instructions_next = verdict == END_IN_STRING_FAULT
                                 ? TARGET_PAGE_SIZE : 1;
    stretch->ns = r->mark.ns = MIN(thread_clock() - start, 2 * LONGEST_NS);
    trace_cp_stretch(r->mark.pc, verdict, stretch->ns, stretch->native_ns,
                     trips, r->mark.pages->len);

    replay_save_instructions();
    cp_landmark_put(&r->mark);
    cp_timers_skip(stretch->ns);
    if (exit.reason == CP_EXIT_REFUSED) {
        error_setg(errp, "KVM has refused to run the guest's code");
        return false;
    }
    return true;
}
