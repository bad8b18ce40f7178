/*
 * What depends on the guest's architecture.  Each has a subfolder for it.
 *
 * Functions need the BQL unless they say otherwise.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_TARGET_TARGET_H
#define CP_TARGET_TARGET_H

#include "cp/target/arch.h"

/* That of this emulator */
extern const CpArch *const cp_arch;

/* Before the machine is built. */
void cp_target_init(void);
/* Can this board and CPU be saved?  If so, their pages have CP_BLOCK_SIZE. */
bool cp_target_check(Error **errp);

/* The model of the CPU */

CpCpu *cp_cpu_describe(void);
/* Warn if this VM's checkpoints will not load under TCG. */
void cp_cpu_warn_unportable(void);
bool cp_cpu_check(const CpMachine *machine, Error **errp);
/* Take on @cpu's vendor and features that vary by accelerator or host. */
void cp_cpu_adopt(const CpCpu *cpu);
/* The -smp and -device options that give a VM the vCPUs of @machine. */
char *cp_topology_options(const CpMachine *machine);

/* What hw/hardware.c needs to know of the board to describe it */

typedef struct CpBoard {
    const char *const *properties; /* of -machine, to be read as they are */
    /* More of them, which no device's state shows; a load compares these. */
    const char *const *fixed;
    const char *setting; /* a computed one, as key=value; or NULL */
    const char *cpu_id_property; /* says which slot a plugged vCPU is in */
    const char *implied_rom; /* an option ROM that the board adds by itself */
    int64_t firmware_size; /* of a -bios that builds the same board, or -1 */
} CpBoard;

CpBoard cp_board(void);
/* The features that the user has turned on or off, as key=value. */
strList *cp_cpu_settings(void);

/* Device state */

/* How a rollback may load a section without a reset of the machine */
typedef struct CpSectionTraits {
    const char *name;
    enum {
        /* Load even if equal: other loads change it, or not all is saved. */
        CP_SECTION_ALWAYS = 1,
        /* It follows a clock, so a load is checked only by its size. */
        CP_SECTION_TIMED = 2,
        /* Nothing of the old state survives its load, which needs no check. */
        CP_SECTION_CLEAN = 4,
    } flags;
} CpSectionTraits;

extern const CpSectionTraits cp_board_sections[]; /* ends with a NULL name */

/* Migration has neither of these sections.  The clocks precede all devices. */
extern const VMStateDescription vmstate_cp_clock;
extern void *const cp_clock_opaque;
/* One for each vCPU, after the devices; converts from the other accelerator. */
extern const VMStateDescription vmstate_cp_cpu;
/* Before a save: have the stopped vCPUs do what they owe each other. */
void cp_cpu_finish_work(void);
/* All sections are loaded: hand the vCPUs to the accelerator. */
void cp_cpu_put_loaded(void);
/* Before that, if the machine was not reset: clear what a reset would have. */
void cp_cpu_rolled_back(void);
/* Under TCG: clear the exception flags that the guest has not read yet. */
void cp_cpu_drop_new_fp_flags(void);
/*
 * Under TCG: the vCPUs and their clocks bit for bit, where a save and a load
 * would round or normalise.  Such a copy is good only in this process.
 */
GBytes *cp_cpu_copy(void);
void cp_cpu_put_back(GBytes *copy);

/* The guest's clocks */

/* Under TCG: undo the last @ns, in which nothing may have read a clock. */
void cp_clock_take_back(int64_t ns);
/* Under KVM, while the vCPUs stay stopped: note the clocks; set them back. */
void cp_kvm_mark_clocks(void);
void cp_kvm_rewind_clocks(void);

/* Where a vCPU's program is */

/* The same as cp_arch->regs */
#ifdef TARGET_I386
#define CP_VCPU_REGS 16
#else
#define CP_VCPU_REGS 32
#endif

/* As stored: hosts are little-endian. */
typedef struct CpVcpu {
    uint64_t regs[CP_VCPU_REGS];
    uint64_t pc;
    uint64_t flags; /* without those that accelerators set differently */
    CpMmu mmu;
    uint64_t vectors; /* a hash */
    uint64_t halted;
} CpVcpu;

/* @cpu must be stopped with its registers fetched, or be current_cpu. */
CpVcpu cp_vcpu_get(CPUState *cpu);
uint64_t cp_vcpu_mode(CPUState *cpu);
/* The vCPU's own array of CpVcpu.regs, which TCG's globals are backed by. */
uint64_t *cp_vcpu_regs(CPUState *cpu);
/* The TCG global of one of them, while code is being translated. */
struct TCGv_i64_d *cp_vcpu_reg_global(CPUState *cpu, int reg);
/* Is it running 16, 32 or 64-bit code? */
int cp_vcpu_code_bits(CPUState *cpu);
/* Is @code, which @cpu is translating, a jump, a call or a return? */
bool cp_insn_is_branch(CPUState *cpu, const uint8_t *code, size_t size);
/* Does a block with these flags begin by repeating a string instruction? */
bool cp_tb_repeats_insn(uint32_t tb_flags);
/* More of the registers of all vCPUs, as an ELF core has them. */
GBytes *cp_vcpus_notes(void);

/* Whose instructions a vCPU runs under TCG.  For its thread, without BQL. */

/* Whatever changes one of these makes TCG leave translated code. */
typedef struct CpContext {
    uint64_t page_table; /* 0 without paging */
    bool user;
    bool may_have_switched; /* true at least once after a switch of tasks */
} CpContext;

typedef struct CpUserPage {
    uint64_t virtual;
    const uint8_t *data; /* NULL if it is not in RAM */
    uint64_t tables; /* a hash of where those are that lead to it */
    uint64_t anchor; /* where an entry of them is that lasts as long as they */
} CpUserPage;

CpContext cp_vcpu_context(CPUState *cpu);
/*
 * Has qemucp_mark() marked the task?  @space_is_new if the kernel has only just
 * changed to its page tables.
 */
bool cp_vcpu_is_marked(CPUState *cpu, bool space_is_new);
/* Find the highest 4 KiB page of user mode that lies @below that address. */
bool cp_vcpu_user_page(CPUState *cpu, uint64_t below, CpUserPage *page);
/* Where the entry at @anchor leads; 0 if nowhere, or if that is not in RAM. */
uint64_t cp_anchor_read(uint64_t anchor);

/* The rest is for KVM.  It does nothing under TCG. */

/*
 * What a guest's first write to a page costs it under KVM's dirty log, at least
 * 1.  Any thread may ask; the first call takes some milliseconds.
 */
int64_t cp_kvm_fault_ns(void);

/* KVM's copies of the guest's page tables.  The vCPUs must be stopped. */

typedef enum CpShadows {
    CP_SHADOWS_NONE,
    /* cp_shadow_outdated() finds the stale ones, unless a device wrote RAM. */
    CP_SHADOWS_KNOWN,
    CP_SHADOWS_ANY,
} CpShadows;

/* Which copies may KVM have?  Call once per load, with registers fetched. */
CpShadows cp_shadow_survey(void);
/* Could a copy be wrong once these words have changed?  For any thread. */
bool cp_shadow_outdated(const void *before, const void *after, size_t size);
/* Have KVM drop them all. */
bool cp_shadow_drop(Error **errp);

/* gdb's breakpoints in a KVM guest's code.  The vCPUs must be stopped. */

/* Give the guest its own bytes back.  Their pages become dirty. */
void cp_breakpoints_lift(void);
/* Undo that.  If RAM was @loaded meanwhile, find their places anew. */
void cp_breakpoints_plant(bool loaded);

#endif
