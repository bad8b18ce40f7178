/*
 * Finding the instructions of a page that the host's CPU must not run
 *
 * Nothing here needs a running QEMU, and any bytes may be passed.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_NATIVE_SCAN_H
#define CP_NATIVE_SCAN_H

/*
 * CPUID's feature words: what both the guest's CPU and the host's have.
 * AVX only if the guest has enabled it.
 */
typedef struct CpIsa {
    uint32_t leaf1_edx, leaf1_ecx, leaf7_ebx, leaf7_ecx, ext1_ecx;
} CpIsa;

typedef struct CpScan {
    /* The offsets of the instructions that must trap, in rising order. */
    uint16_t traps[4096];
    unsigned count;
    /* A patch might hit data: the page must run in TCG. */
    bool unsafe;
    /* The result may be another once @before or @after is not NULL. */
    bool provisional;
} CpScan;

/*
 * Scan a page of 64-bit user code.  @before and @after are the virtually
 * adjacent executable pages, or NULL; @entry is an offset at which an
 * instruction is known to start, or -1.
 *
 * A plain SYSCALL and UD2 are never listed.  Other instructions that trap by
 * themselves (INT3, HLT, port I/O, privileged and invalid ones) are not listed
 * where they look like padding or data.  So the caller must be ready for their
 * exceptions, and for INT3 go back to its first byte.
 *
 * Without @before, a lone x87 or MMX instruction in the page's first bytes is
 * taken for the tail of another, unless it is at @entry.  So scan a provisional
 * page again as soon as its neighbour is there, even if it has no traps.
 */
void cp_scan_page(const CpIsa *isa, const uint8_t *before, const uint8_t *page,
                  const uint8_t *after, int entry, CpScan *scan);

#endif
