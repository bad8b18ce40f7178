/*
 * Writing an instruction trace for ChampSim, one file a vCPU
 *
 * ChampSim tells the kinds of branches apart by whether they read and write the
 * instruction pointer, the stack pointer, the flags and any other register.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <capstone.h>
#include "xz-file.h"

/* ChampSim fixes these three.  Other registers have Capstone's numbers. */
#define REG_SP 6
#define REG_FLAGS 25
#define REG_IP 26
#define REG_MEMORY 255 /* the source of a branch through a fixed address */

typedef struct Record {
    uint64_t ip;
    uint8_t is_branch;
    uint8_t taken;
    uint8_t written[2];
    uint8_t read[4];
    uint64_t stored[2];
    uint64_t loaded[4];
} Record;

G_STATIC_ASSERT(sizeof(Record) == 64);

typedef struct Insn {
    Record record; /* what is known at translation time */
    uint64_t next; /* a conditional branch's fall-through address; else 0 */
} Insn;

typedef struct Trace {
    char *name; /* NULL unless there is such a vCPU */
    XzFile *file; /* NULL until the first record after a report */
    bool running; /* @insn has started, and is not written yet */
    Insn insn;
    uint64_t count;
} Trace;

static Number limit = { "limit", UINT64_MAX };
static Trace *traces;
static int vcpus;
static GPtrArray *insns; /* those of the translated code */
static GMutex insns_lock; /* outside run-to-cp, vCPUs may run in parallel */

static uint8_t register_number(uint16_t reg)
{
    static const uint16_t aliases[][5] = {
        { X86_REG_RAX, X86_REG_EAX, X86_REG_AX, X86_REG_AL, X86_REG_AH },
        { X86_REG_RBX, X86_REG_EBX, X86_REG_BX, X86_REG_BL, X86_REG_BH },
        { X86_REG_RCX, X86_REG_ECX, X86_REG_CX, X86_REG_CL, X86_REG_CH },
        { X86_REG_RDX, X86_REG_EDX, X86_REG_DX, X86_REG_DL, X86_REG_DH },
        { X86_REG_RSI, X86_REG_ESI, X86_REG_SI, X86_REG_SIL },
        { X86_REG_RDI, X86_REG_EDI, X86_REG_DI, X86_REG_DIL },
        { X86_REG_RBP, X86_REG_EBP, X86_REG_BP, X86_REG_BPL },
    };

    switch (reg) {
    case X86_REG_INVALID: /* which also pads the shorter rows above */
        return 0;
    case X86_REG_RSP: case X86_REG_ESP: case X86_REG_SP: case X86_REG_SPL:
        return REG_SP;
    case X86_REG_EFLAGS:
        return REG_FLAGS;
    case X86_REG_RIP: case X86_REG_EIP: case X86_REG_IP:
        return 0; /* ChampSim would take the instruction for a branch */
    case X86_REG_R8B ... X86_REG_R15B:
        return X86_REG_R8 + reg - X86_REG_R8B;
    case X86_REG_R8W ... X86_REG_R15W:
        return X86_REG_R8 + reg - X86_REG_R8W;
    case X86_REG_R8D ... X86_REG_R15D:
        return X86_REG_R8 + reg - X86_REG_R8D;
    case X86_REG_YMM0 ... X86_REG_YMM31:
        return X86_REG_XMM0 + reg - X86_REG_YMM0;
    }
    for (size_t i = 0; i < G_N_ELEMENTS(aliases); i++) {
        for (size_t k = 0; k < G_N_ELEMENTS(aliases[i]); k++) {
            if (aliases[i][k] == reg) {
                return aliases[i][0];
            }
        }
    }
    /* No clash: Capstone's 6, 25 and 26 are BP, EFLAGS and EIP, done above. */
    return reg;
}

static void add_register(uint8_t *list, size_t size, uint8_t number)
{
    uint8_t *unused = memchr(list, 0, size);

    if (number && unused && !memchr(list, number, size)) {
        *unused = number;
    }
}

#define ADD(list, number) add_register(list, sizeof(list), number)

/* What an indirect branch takes its target from */
static uint8_t target_register(const cs_x86_op *op)
{
    uint8_t number = register_number(op->type == X86_OP_REG ? op->reg :
                                     op->mem.index ?: op->mem.base);

    return number && number != REG_SP ? number : REG_MEMORY;
}

/* NULL if Capstone does not know it.  Valid until this thread's next call. */
static const cs_insn *decode(const struct qemu_plugin_insn *insn, csh *decoder)
{
    static const cs_mode modes[] = { CS_MODE_16, CS_MODE_32, CS_MODE_64 };
    static __thread csh decoders[G_N_ELEMENTS(modes)];
    static __thread cs_insn *decoded;
    int mode = qemu_cp_plugin.host->code_bits() / 32; /* an index of @modes */
    csh *handle = &decoders[mode];
    uint8_t bytes[INSN_SIZE_MAX];
    size_t size = qemu_plugin_insn_data(insn, bytes, sizeof(bytes));
    uint64_t address = qemu_plugin_insn_vaddr(insn);
    const uint8_t *code = bytes;

    if (!*handle) {
        /* Capstone sets up its tables at the first use. */
        static GMutex lock;
        g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);

        if (cs_open(CS_ARCH_X86, modes[mode], handle)) {
            g_error("This Capstone cannot decode x86");
        }
        cs_option(*handle, CS_OPT_DETAIL, CS_OPT_ON);
        decoded = decoded ?: cs_malloc(*handle);
    }
    *decoder = *handle;
    return cs_disasm_iter(*handle, &code, &size, &address, decoded) ? decoded
                                                                    : NULL;
}

static void describe_branch(Insn *insn, csh decoder, const cs_insn *decoded)
{
    const cs_x86_op *op = decoded->detail->x86.operands;
    bool direct = decoded->detail->x86.op_count && op->type == X86_OP_IMM;
    bool call = cs_insn_group(decoder, decoded, CS_GRP_CALL);
    Record *r = &insn->record;

    r->is_branch = r->taken = true;
    ADD(r->written, REG_IP);
    if (call || cs_insn_group(decoder, decoded, CS_GRP_RET)) {
        ADD(r->written, REG_SP);
        ADD(r->read, REG_SP);
        ADD(r->read, call ? REG_IP : 0);
        ADD(r->read, call && !direct ? target_register(op) : 0);
    } else if (decoded->id == X86_INS_JMP || decoded->id == X86_INS_LJMP) {
        ADD(r->read, direct ? 0 : target_register(op));
    } else if (cs_insn_group(decoder, decoded, CS_GRP_BRANCH_RELATIVE)) {
        ADD(r->read, REG_IP);
        ADD(r->read, cs_reg_read(decoder, decoded, X86_REG_EFLAGS)
                     ? REG_FLAGS : X86_REG_RCX);
        ADD(r->written, cs_reg_write(decoder, decoded, X86_REG_RCX) ||
                        cs_reg_write(decoder, decoded, X86_REG_ECX) ||
                        cs_reg_write(decoder, decoded, X86_REG_CX)
                        ? X86_REG_RCX : 0);
        insn->next = decoded->address + decoded->size;
    } else {
        /* System calls and the like are of ChampSim's kind "other". */
        ADD(r->read, REG_FLAGS);
    }
}

/* Capstone 4 lists the wrong registers for these instructions. */
static void correct_capstone(Record *r, const cs_insn *decoded)
{
    const cs_x86_op *op = decoded->detail->x86.operands;

    switch (decoded->id) {
    case X86_INS_TEST:
        memset(r->written, 0, sizeof(r->written));
        ADD(r->written, REG_FLAGS);
        break;
    case X86_INS_CWD: case X86_INS_CDQ: case X86_INS_CQO:
        memset(r->written, 0, sizeof(r->written));
        ADD(r->written, X86_REG_RDX);
        break;
    case X86_INS_CMPXCHG:
        ADD(r->read, op->type == X86_OP_REG ? register_number(op->reg) : 0);
        ADD(r->written, X86_REG_RAX);
        ADD(r->written, REG_FLAGS);
        break;
    case X86_INS_XADD:
        ADD(r->written, REG_FLAGS);
        break;
    case X86_INS_RCL: case X86_INS_RCR:
        ADD(r->read, REG_FLAGS);
        break;
    case X86_INS_NOP:
        memset(r->read, 0, sizeof(r->read));
        break;
    }
}

/*
 * @list may fill up.  So the explicit operands, which come last in @regs, are
 * added first, and the flags last.
 */
static void add_registers(uint8_t *list, size_t size, const cs_regs regs,
                          int count)
{
    bool flags = false;

    while (count--) {
        if (regs[count] == X86_REG_EFLAGS) {
            flags = true;
        } else {
            add_register(list, size, register_number(regs[count]));
        }
    }
    add_register(list, size, flags ? REG_FLAGS : 0);
}

static Insn *describe(const struct qemu_plugin_insn *translated)
{
    Insn *insn = g_new0(Insn, 1);
    Record *r = &insn->record;
    uint8_t reads, writes;
    cs_regs read, written;
    csh decoder;
    const cs_insn *decoded = decode(translated, &decoder);

    r->ip = qemu_plugin_insn_vaddr(translated);
    if (decoded && is_branch(translated)) {
        describe_branch(insn, decoder, decoded);
    } else if (decoded && !cs_regs_access(decoder, decoded, read, &reads,
                                          written, &writes)) {
        add_registers(r->read, sizeof(r->read), read, reads);
        add_registers(r->written, sizeof(r->written), written, writes);
        correct_capstone(r, decoded);
    }
    g_mutex_lock(&insns_lock);
    g_ptr_array_add(insns, insn);
    g_mutex_unlock(&insns_lock);
    return insn;
}

static XzFile *file_of(Trace *trace)
{
    if (!trace->file) {
        trace->file = xz_create(trace->name);
    }
    return trace->file;
}

/* Write the running instruction, if any.  @ip is the next one's address. */
static void write_record(unsigned int vcpu, uint64_t ip)
{
    Trace *trace = &traces[vcpu];

    if (trace->running) {
        trace->insn.record.taken &= ip != trace->insn.next;
        xz_write(file_of(trace), &trace->insn.record, sizeof(Record));
        trace->count++;
        trace->running = false;
    }
}

static void run(unsigned int vcpu, void *opaque)
{
    Trace *trace = &traces[vcpu];
    const Insn *insn = opaque;

    write_record(vcpu, insn->record.ip);
    if (trace->count < limit.value) {
        trace->insn = *insn;
        trace->running = true;
    }
}

static void access_data(unsigned int vcpu, qemu_plugin_meminfo_t info,
                        uint64_t address, void *unused)
{
    Record *r = &traces[vcpu].insn.record;
    bool store = qemu_plugin_mem_is_store(info);
    uint64_t *list = store ? r->stored : r->loaded;
    size_t size = store ? G_N_ELEMENTS(r->stored) : G_N_ELEMENTS(r->loaded);

    for (size_t i = 0; i < size && list[i] != address; i++) {
        if (!list[i]) {
            list[i] = address;
            break;
        }
    }
}

static void translate(qemu_plugin_id_t id, struct qemu_plugin_tb *tb)
{
    size_t count = qemu_plugin_tb_n_insns(tb);

    for (size_t i = 0; i < count; i++) {
        struct qemu_plugin_insn *insn = qemu_plugin_tb_get_insn(tb, i);

        qemu_plugin_register_vcpu_insn_exec_cb(
            insn, run, QEMU_PLUGIN_CB_NO_REGS, describe(insn));
        qemu_plugin_register_vcpu_mem_cb(insn, access_data,
                                         QEMU_PLUGIN_CB_NO_REGS,
                                         QEMU_PLUGIN_MEM_RW, NULL);
    }
}

static void undo(unsigned int vcpu, uint64_t pc)
{
    traces[vcpu].running = false;
}

static void flush(qemu_plugin_id_t id)
{
    g_ptr_array_set_size(insns, 0);
}

static void start_vcpu(qemu_plugin_id_t id, unsigned int vcpu)
{
    Trace *trace = &traces[vcpu];

    if (!trace->name) {
        trace->name = g_strdup_printf("cpu%u.champsim.xz", vcpu);
    }
}

void qemu_cp_plugin_report(bool goes_on)
{
    for (int i = 0; i < vcpus; i++) {
        Trace *trace = &traces[i];

        if (trace->name) {
            write_record(i, 0);
            xz_close(file_of(trace));
            trace->file = NULL;
            trace->count = 0;
        }
    }
}

CpPlugin qemu_cp_plugin = { .undo = undo, .leave = write_record };

QEMU_PLUGIN_EXPORT int qemu_plugin_install(qemu_plugin_id_t id,
                                           const qemu_info_t *info, int argc,
                                           char **argv)
{
    if (strcmp(info->target_name, "x86_64")) {
        fprintf(stderr, "Plugin champsim traces only x86 guests\n");
        return -1;
    }
    if (!require_host("champsim") ||
        !parse_options("champsim", argc, argv, &limit, 1)) {
        return -1;
    }
    vcpus = info->system.max_vcpus;
    traces = g_new0(Trace, vcpus);
    insns = g_ptr_array_new_with_free_func(g_free);
    qemu_plugin_register_vcpu_init_cb(id, start_vcpu);
    qemu_plugin_register_vcpu_tb_trans_cb(id, translate);
    qemu_plugin_register_flush_cb(id, flush);
    report_at_exit(id);
    return 0;
}
