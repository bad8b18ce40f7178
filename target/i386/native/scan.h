/*
 * Finding out whether the host's CPU may run a page of code
 *
 * Nothing here needs a running QEMU, and any bytes may be passed.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_NATIVE_SCAN_H
#define CP_NATIVE_SCAN_H

typedef struct CpIsa {
    /*
     * CPUID's feature words: what both the guest's CPU and the host's have.
     * AVX only if the guest has enabled it.
     */
    uint32_t leaf1_edx, leaf1_ecx, leaf7_ebx, leaf7_ecx, ext1_ecx;
    /* Not 0 if the sandbox traps each x87 instruction that waits. */
    uint32_t x87_traps;
} CpIsa;

typedef struct CpScan {
    /* It has an instruction that would neither trap nor do what TCG does. */
    bool refused;
    /* Its first instruction may be another once @before is not NULL. */
    bool guessed_start;
    /* Its last one cannot be judged, nor may it run, until @after is. */
    bool open_end;
} CpScan;

/*
 * Scan a page of 64-bit user code.  @before and @after are the virtually
 * adjacent executable pages, or NULL; @entry is an offset at which an
 * instruction is known to start, or -1.
 */
CpScan cp_scan_page(const CpIsa *isa, const uint8_t *before,
                    const uint8_t *page, const uint8_t *after, int entry);

#endif
