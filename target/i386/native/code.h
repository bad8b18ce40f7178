/*
 * Which of the guest's pages the sandbox may run, and which it may write
 *
 * It runs a page only once a scan has allowed that, and never writes one that
 * is scanned or that TCG has translated.  TCG's protection of code tells of all
 * other writes.
 *
 * At its own address, a page runs as it is or not at all.  A copy with traps
 * patched in would be read by the guest too, which may have a table that only
 * looks like code, or copy or check its own.
 *
 * Pages are given by their offset in QEMU's RAM.  One CpCode exists at a time.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_NATIVE_CODE_H
#define CP_NATIVE_CODE_H

#include "ram.h"
#include "scan.h"

typedef struct CpCode CpCode;

/* A page, and the executable ones around it or NULL */
typedef struct CpCodePage {
    ram_addr_t offset;
    const uint8_t *before, *data, *after;
    int entry; /* where an instruction starts, or -1 */
} CpCodePage;

CpCode *cp_code_new(const CpGuestRam *ram, const CpIsa *isa);
void cp_code_free(CpCode *code);

/* This rises whenever an earlier answer of the next two no longer holds. */
uint64_t cp_code_generation(const CpCode *code);
bool cp_code_grant_write(CpCode *code, ram_addr_t page);
/* @followed says whether the next page may be executable. */
bool cp_code_may_run(const CpCode *code, ram_addr_t page, bool followed);

/* These return whether it now runs otherwise. */
bool cp_code_scan(CpCode *code, const CpCodePage *page);
/* Only if its scan has missed a neighbour that is now there. */
bool cp_code_improve_scan(CpCode *code, const CpCodePage *page);
bool cp_code_is_refused(const CpCode *code, ram_addr_t page);
void cp_code_refuse(CpCode *code, ram_addr_t page);
/* Forget its scan and its translations, since it is about to be written. */
void cp_code_release(ram_addr_t page);
/* How many scans have been forgotten or replaced. */
uint64_t cp_code_changes(const CpCode *code);

#endif
