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
#include <stdint.h>

/* Queries about the current vCPU, for use while translating and in undo() */
typedef struct CpPluginHost {
    bool (*in_user_mode)(void);
    int (*code_bits)(void); /* 16, 32 or 64 */
    uint64_t (*physical_address)(uint64_t virtual);
} CpPluginHost;

typedef struct CpPlugin {
    /* Optional: a run-to-cp begins.  Without this, a plugin sees no warm-up. */
    void (*begin)(bool warm_up);
    /* Optional: the instruction whose callbacks ran last did not complete. */
    void (*undo)(unsigned int vcpu, uint64_t pc);
    /* Optional: an interrupt or the end of a run-to-cp comes before @pc. */
    void (*leave)(unsigned int vcpu, uint64_t pc);
    /* QEMU sets this before qemu_plugin_install(); NULL in a stock QEMU. */
    const CpPluginHost *host;
} CpPlugin;

/*
 * Optional, beside qemu_cp_plugin: for run-to-cp's report=on, write the results
 * and forget all that was counted.  Translated code stays, with its callbacks.
 */
__attribute__((visibility("default"))) void qemu_cp_plugin_report(void);

#endif
