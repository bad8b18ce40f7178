/*
 * A private KVM vCPU that runs nothing but user code
 *
 * It has the guest's RAM at the guest's addresses, and above that a pool of
 * pages for its own page tables.  The upper half of each address space belongs
 * to a monitor in ring 0, whose handlers only halt.
 *
 * RDTSC traps.  So does x87, which always has an exception pending: all of it
 * but the few instructions that do not wait, and unless the CPU is emulated.
 *
 * A sandbox is used by the one thread that has created it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_NATIVE_SANDBOX_H
#define CP_NATIVE_SANDBOX_H

#include "ram.h"
#include "state.h"

#define CP_TABLE_ENTRIES 512
/* User code has the addresses below this. */
#define CP_USER_END (1ULL << 47)
/* No address space has anything here. */
#define CP_NOWHERE 0xffffffffe0000000ULL

typedef struct CpSandbox CpSandbox;

typedef struct CpExit {
    enum {
        CP_EXIT_DEADLINE,
        CP_EXIT_EXCEPTION, /* before the instruction that raised it */
        CP_EXIT_SYSCALL, /* before it too, but it has overwritten RCX and R11 */
        CP_EXIT_REFUSED, /* KVM would not go on, but the state is good */
        CP_EXIT_LOST, /* it is not */
    } reason;
    int vector;
    /* Of a page fault */
    uint64_t address;
    uint32_t error_code;
} CpExit;

CpSandbox *cp_sandbox_new(const CpGuestRam *ram, Error **errp);
void cp_sandbox_free(CpSandbox *box);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(CpSandbox, cp_sandbox_free)

/* The pool.  KVM may remember what a page was, so none is ever used twice. */

uint64_t cp_sandbox_pages_left(const CpSandbox *box);
/* A page of zeros.  There must be one left. */
void *cp_sandbox_page(CpSandbox *box);
/* The same, as the root of an address space that has only the monitor. */
uint64_t *cp_sandbox_root(CpSandbox *box);
uint64_t cp_sandbox_physical(const CpSandbox *box, const void *in_pool);
void *cp_sandbox_host(const CpSandbox *box, uint64_t physical);
/* Change an entry of a page table, and have the vCPU forget the old one. */
void cp_sandbox_set_entry(CpSandbox *box, uint64_t *entry, uint64_t value);
/* Would the vCPU have to forget @old? */
bool cp_entry_revokes(uint64_t old, uint64_t new);

/* Running.  Between a put and a get, @state's vectors are in the vCPU. */

bool cp_sandbox_put_vectors(CpSandbox *box, const CpUserState *state);
bool cp_sandbox_get_vectors(CpSandbox *box, CpUserState *state);
void cp_sandbox_switch(CpSandbox *box, const uint64_t *root);
/* Run until the first trap, or until get_clock() is past @deadline. */
CpExit cp_sandbox_run(CpSandbox *box, CpUserState *state, int64_t deadline);

/* probe.c: does this host do all that?  It may fail to trap x87. */
bool cp_sandbox_probe(bool *x87_traps, Error **errp);

#endif
