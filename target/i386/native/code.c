/*
 * The scans of pages, and keeping them true
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/native.h"
#include "cpu.h"
#include "code.h"
#include "exec/cputlb.h"
#include "exec/exec-all.h"
#include "exec/ram_addr.h"
#include "accel/tcg/tb-internal.h"

enum { UNSCANNED, ALLOWED, REFUSED };
enum { BEFORE = 1, AFTER = 2 };

typedef struct Page {
    uint8_t state:2;
    uint8_t missed:2; /* the neighbours that might change its scan */
    uint8_t granted:1; /* some page table may let the sandbox write it */
} Page;

struct CpCode {
    CpIsa isa;
    Page *pages;
    ram_addr_t end;
    uint64_t generation;
    uint64_t changes;
};

/* For the hooks, whose callers have the replay lock or have stopped the VM */
static CpCode *current;

CpCode *cp_code_new(const CpGuestRam *ram, const CpIsa *isa)
{
    current = g_new(CpCode, 1);
    *current = (CpCode) {
        .isa = *isa,
        .pages = g_new0(Page, ram->offset_end >> TARGET_PAGE_BITS),
        .end = ram->offset_end,
    };
    return current;
}

void cp_code_free(CpCode *code)
{
    current = NULL;
    g_free(code->pages);
    g_free(code);
}

static Page *page_at(const CpCode *code, ram_addr_t offset)
{
    return &code->pages[offset >> TARGET_PAGE_BITS];
}

uint64_t cp_code_generation(const CpCode *code)
{
    return code->generation;
}

uint64_t cp_code_changes(const CpCode *code)
{
    return code->changes;
}

bool cp_code_grant_write(CpCode *code, ram_addr_t page)
{
    Page *p = page_at(code, page);

    if (!p->granted) {
        p->granted = cpu_physical_memory_get_dirty_flag(page,
                                                        DIRTY_MEMORY_CODE);
    }
    return p->granted;
}

bool cp_code_may_run(const CpCode *code, ram_addr_t page, bool followed)
{
    const Page *p = page_at(code, page);

    return p->state == ALLOWED && !(followed && p->missed & AFTER);
}

bool cp_code_is_refused(const CpCode *code, ram_addr_t page)
{
    return page_at(code, page)->state == REFUSED;
}

static void forget_scan(CpCode *code, Page *p)
{
    if (p->state != UNSCANNED) {
        *p = (Page) {};
        code->generation++;
        code->changes++;
    }
}

/* TCG ends the protection at a write, but only of a page that it knows. */
static void protect(ram_addr_t page)
{
    TranslationBlock on_page = { .page_addr = { page, -1 } };

    if (cpu_physical_memory_get_dirty_flag(page, DIRTY_MEMORY_CODE)) {
        tb_lock_page0(page);
        tlb_protect_code(page);
        tb_unlock_pages(&on_page);
    }
}

/* Returns whether that is a change. */
static bool set_state(CpCode *code, ram_addr_t page, unsigned state,
                      unsigned missed)
{
    Page *p = page_at(code, page);
    bool changes = state != p->state;

    if (changes) {
        forget_scan(code, p);
        protect(page);
        p->state = state;
    }
    /* Another mapping may have shown the other neighbour. */
    p->missed = changes ? missed : missed & p->missed;
    return changes;
}

void cp_code_refuse(CpCode *code, ram_addr_t page)
{
    set_state(code, page, REFUSED, 0);
}

static bool scan_page(CpCode *code, const CpCodePage *page)
{
    CpScan scan = cp_scan_page(&code->isa, page->before, page->data,
                               page->after, page->entry);

    return set_state(code, page->offset, scan.refused ? REFUSED : ALLOWED,
                     (scan.guessed_start ? BEFORE : 0) |
                     (scan.open_end && !scan.refused ? AFTER : 0));
}

bool cp_code_improve_scan(CpCode *code, const CpCodePage *page)
{
    unsigned there = (page->before ? BEFORE : 0) | (page->after ? AFTER : 0);

    return page_at(code, page->offset)->missed & there && scan_page(code, page);
}

bool cp_code_scan(CpCode *code, const CpCodePage *page)
{
    return page_at(code, page->offset)->state == UNSCANNED
           ? scan_page(code, page) : cp_code_improve_scan(code, page);
}

void cp_code_release(ram_addr_t page)
{
    if (!cpu_physical_memory_get_dirty_flag(page, DIRTY_MEMORY_CODE)) {
        tb_invalidate_phys_range(page, page + TARGET_PAGE_SIZE - 1);
    }
}

void cp_native_code_protected(uint64_t page)
{
    if (current && page < current->end && page_at(current, page)->granted) {
        page_at(current, page)->granted = false;
        current->generation++;
    }
}

void cp_native_code_written(uint64_t page)
{
    if (current && page < current->end) {
        forget_scan(current, page_at(current, page));
    }
}
