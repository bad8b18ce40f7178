/*
 * What is alike in both machines, and in their vCPUs
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "exec/target_page.h"
#include "hw/core/cpu.h"
#include "qapi/error.h"
#include "system/cpus.h"
#include "system/dump.h"
#include "system/kvm.h"
#include "elf.h"
#include "virt.h"

bool cp_virt_check(bool is_virt, bool cpu_has_64_bits, const char *usual_cpu,
                   Error **errp)
{
    /* The oldest versions of Arm's machine have smaller pages. */
    if (!is_virt || kvm_enabled() || TARGET_PAGE_SIZE != CP_BLOCK_SIZE) {
        error_setg(errp, "In qemu-system-%s, checkpoints need -machine virt "
                   "and -accel tcg", cp_arch->name);
        return false;
    }
    if (!cpu_has_64_bits) {
        error_setg(errp, "Checkpoints need a 64-bit CPU; start with -cpu %s",
                   usual_cpu);
    }
    return cpu_has_64_bits;
}

/* These machines cannot plug vCPUs. */
char *cp_topology_options(const CpMachine *machine)
{
    return g_strdup_printf("-smp %" PRId64, machine->cpus);
}

static void do_nothing(CPUState *cpu, run_on_cpu_data unused)
{
}

/* That one has powered another on is only an entry in the other's work list. */
void cp_cpu_finish_work(void)
{
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        if (!cpu_work_list_empty(cpu)) {
            run_on_cpu(cpu, do_nothing, RUN_ON_CPU_NULL);
        }
    }
}

/* A load leaves nothing to be done for these. */

void cp_cpu_put_loaded(void)
{
}

void cp_cpu_rolled_back(void)
{
}

void cp_cpu_drop_new_fp_flags(void)
{
}

/* An instruction counts once, however long it takes. */
bool cp_tb_repeats_insn(uint32_t tb_flags)
{
    return false;
}

typedef struct Notes {
    DumpState dump; /* QEMU reads the byte order from it */
    GByteArray *bytes;
} Notes;

static int add_note(const void *note, size_t size, void *dump)
{
    g_byte_array_append(container_of(dump, Notes, dump)->bytes, note, size);
    return 0;
}

GBytes *cp_vcpus_notes(void)
{
    Notes notes = {
        .dump.dump_info.d_endian = ELFDATA2LSB,
        .bytes = g_byte_array_new(),
    };
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        cpu_write_elf64_note(add_note, cpu, cpu->cpu_index + 1, &notes.dump);
    }
    return g_byte_array_free_to_bytes(notes.bytes);
}
