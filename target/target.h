/*
 * All that depends on the guest's architecture, which has a folder here
 *
 * Functions need the BQL unless they say otherwise.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_TARGET_TARGET_H
#define CP_TARGET_TARGET_H

#include "cp/checkpoint/format/format.h"

/* Before the machine is built. */
void cp_target_init(void);

/* The model of the CPU */

CpCpu *cp_cpu_describe(void);
/* Warn if this VM's checkpoints will not load under TCG. */
void cp_cpu_warn_unportable(void);
bool cp_cpu_check(const CpMachine *machine, Error **errp);
/* Take on those traits of @cpu that depend on the accelerator and the host. */
void cp_cpu_adopt(const CpCpu *cpu);
/* QEMU's options for the checkpoint's vCPUs. */
char *cp_topology_options(const CpMachine *machine);

/* The board, as far as it takes more than QEMU's common code to describe it */

typedef struct CpBoard {
    const char *const *properties; /* of -machine, to be read as they are */
    const char *setting; /* one more, as key=value */
    const char *cpu_id_property; /* the place of a plugged vCPU */
    const char *implied_rom; /* an option ROM that its device adds */
    uint64_t firmware_size; /* 0 unless it is in a ROM */
} CpBoard;

CpBoard cp_board(void);
/* The features that the user has turned on or off, as key=value. */
strList *cp_cpu_settings(void);

/* Device state */

/* How a rollback may load a section without a reset of the machine */
typedef struct CpSectionTraits {
    const char *name;
    enum {
        /* Loading others may change it, or it has state that is not saved. */
        CP_SECTION_ALWAYS = 1,
        /* It follows a clock, so only its size can be compared. */
        CP_SECTION_TIMED = 2,
        /* Nothing of the old state survives its load. */
        CP_SECTION_CLEAN = 4,
    } flags;
} CpSectionTraits;

extern const CpSectionTraits cp_board_sections[]; /* ends with a NULL name */

/* Only checkpoints have these.  The clocks come before all devices. */
extern const VMStateDescription vmstate_cp_clock;
extern void *const cp_clock_opaque;
/* One for each vCPU, after the devices; converts from the other accelerator. */
extern const VMStateDescription vmstate_cp_cpu;
/* All sections are loaded: hand the vCPUs to the accelerator. */
void cp_cpu_put_loaded(void);
/* Before that in a rollback: drop what only the machine's reset would have. */
void cp_cpu_rolled_back(void);

/* The guest's clocks */

/* Under TCG: undo the last @ns, in which nothing may have read a clock. */
void cp_clock_take_back(int64_t ns);
/* Under KVM, within one stop of the vCPUs: note the clocks; go back there. */
void cp_kvm_mark_clocks(void);
void cp_kvm_rewind_clocks(void);

/* Where a vCPU's program is */

#define CP_VCPU_REGS 16
#define CP_MODE_PRIVILEGE 3 /* the mask; all its bits are set in user mode */
#define CP_MODE_64_BIT 4

/* As stored: hosts are little-endian. */
typedef struct CpVcpu {
    uint64_t regs[CP_VCPU_REGS];
    uint64_t pc;
    uint64_t flags; /* without those that accelerators set differently */
    uint64_t mmu_mode, page_table, mmu_features; /* x86: CR0, CR3 and CR4 */
    uint64_t mode;
    uint64_t vectors; /* a hash */
    uint64_t halted;
} CpVcpu;

/* @cpu must be stopped with its registers fetched, or be the caller's. */
CpVcpu cp_vcpu_get(CPUState *cpu);
uint64_t cp_vcpu_mode(CPUState *cpu);
/* Where the vCPU has its regs, in which TCG has globals for them. */
uint64_t *cp_vcpu_regs(CPUState *cpu);
/* Is it running 16, 32 or 64-bit code? */
int cp_vcpu_code_bits(CPUState *cpu);
/* Does a TCG block with these flags begin in a later turn of an instruction? */
bool cp_tb_repeats_insn(uint32_t tb_flags);
/* More of the registers of all vCPUs, as an ELF core has them. */
GBytes *cp_vcpus_notes(void);

/* Page tables.  These need no VM and no lock, and qemu-cp links them too. */

/* @table starts out as zeros, and stays so if it is not in memory. */
typedef bool CpTableFunc(void *opaque, uint64_t address, void *table,
                         size_t size, Error **errp);
typedef void CpPageFunc(void *opaque, uint64_t virtual, uint64_t physical,
                        uint64_t size, bool user);

bool cp_paging_on(const CpVcpu *vcpu);
/* Visit the mapped pages in the order of their virtual addresses. */
bool cp_paging_walk(const CpVcpu *vcpu, CpTableFunc *read_table,
                    CpPageFunc *visit, void *opaque, Error **errp);

/* KVM's copies of the guest's page tables.  The vCPUs must be stopped. */

typedef enum CpShadows {
    CP_SHADOWS_NONE,
    /* Those that cp_shadow_outdated() knows, if no device has written to RAM */
    CP_SHADOWS_KNOWN,
    CP_SHADOWS_ANY,
} CpShadows;

/* What KVM may have.  Call this once in each load, with registers fetched. */
CpShadows cp_shadow_survey(void);
/* Could a copy of this page be wrong once it has changed?  For any thread. */
bool cp_shadow_outdated(const void *old_page, const void *new_page);
/* Have KVM drop them all. */
bool cp_shadow_drop(Error **errp);

/* gdb's breakpoints, which under KVM are in the guest's code.  Likewise. */

/* Give the guest its own bytes back.  Their pages become dirty. */
void cp_breakpoints_lift(void);
/* Undo that.  If RAM was @loaded meanwhile, find their places anew. */
void cp_breakpoints_plant(bool loaded);

#endif
