/*
 * Which of the guest's pages the sandbox may run, and which it may write
 *
 * It runs a page only once that is scanned, and then a copy if instructions in
 * it have to trap.  It never writes a page that is scanned or that TCG has
 * translated.  TCG's protection of code tells of all other writes.
 *
 * Pages are given by their offset in QEMU's RAM.  One CpCode exists at a time.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_NATIVE_CODE_H
#define CP_NATIVE_CODE_H

#include "sandbox.h"
#include "scan.h"

#define CP_NOT_RUNNABLE UINT64_MAX

typedef struct CpCode CpCode;

/* A page, and the executable ones around it or NULL */
typedef struct CpCodePage {
    ram_addr_t offset;
    const uint8_t *before, *data, *after;
    int entry; /* where an instruction starts, or -1 */
} CpCodePage;

CpCode *cp_code_new(CpSandbox *box, const CpGuestRam *ram, const CpIsa *isa);
void cp_code_free(CpCode *code);

/* This rises whenever an earlier answer of the next two no longer holds. */
uint64_t cp_code_generation(const CpCode *code);
bool cp_code_grant_write(CpCode *code, ram_addr_t page);
/* What to map for running the page at @physical, or CP_NOT_RUNNABLE. */
uint64_t cp_code_runnable(const CpCode *code, ram_addr_t page,
                          uint64_t physical);

/* These return whether it now runs otherwise, and may take a pool's page. */
bool cp_code_scan(CpCode *code, const CpCodePage *page);
/* Only if its scan has missed a neighbour that is now there. */
bool cp_code_improve_scan(CpCode *code, const CpCodePage *page);
/* Has a scan shown for good that this page must stay in TCG? */
bool cp_code_is_unsafe(const CpCode *code, ram_addr_t page);
/* Forget its scan and its translations, since it is about to be written. */
void cp_code_release(ram_addr_t page);
/* How many scans have been forgotten or replaced. */
uint64_t cp_code_changes(const CpCode *code);

#endif
