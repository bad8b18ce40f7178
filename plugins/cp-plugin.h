/*
 * What a TCG plugin may add, to be exact in this QEMU
 *
 * A plugin exports a CpPlugin named qemu_cp_plugin.  One that does not works
 * too, but counts an instruction that faults once for each attempt.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_PLUGIN_H
#define CP_PLUGIN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Queries about the current vCPU, for use while translating and in undo() */
typedef struct CpPluginHost {
    bool (*in_user_mode)(void);
    int (*code_bits)(void); /* 16, 32 or 64 */
    uint64_t (*physical_address)(uint64_t virtual);
    bool (*is_branch)(const uint8_t *code, size_t size);
} CpPluginHost;

typedef struct CpPlugin {
    /*
     * Optional, for a plugin with state: is what follows only to warm it up?
     * That holds for a warm-up, and for instructions that are not selected.
     * Without this, a plugin sees neither.
     */
    void (*begin)(bool warm_up);
    /* Optional: the instruction whose callbacks ran last did not complete. */
    void (*undo)(unsigned int vcpu, uint64_t pc);
    /* Optional: an interrupt, or an end to what it sees, comes before @pc. */
    void (*leave)(unsigned int vcpu, uint64_t pc);
    /* QEMU sets this before qemu_plugin_install(); NULL in a stock QEMU. */
    const CpPluginHost *host;
} CpPlugin;

/* These are optional too, and go beside qemu_cp_plugin. */
#pragma GCC visibility push(default)

/*
 * For run-to-cp's report: write the results, and forget all that was counted.
 * Unless the next instruction @goes_on from the last, forget all other state
 * too.  Translated code stays, with its callbacks.
 */
void qemu_cp_plugin_report(bool goes_on);
/* In a run-to-cp, @vcpu is from now on in the address space that has @id. */
void qemu_cp_plugin_enter(unsigned int vcpu, const char *id);

#pragma GCC visibility pop

#endif
