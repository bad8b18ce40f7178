/*
 * Scanned pages, their patched copies, and keeping both true
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/native.h"
#include "code.h"
#include "exec/cputlb.h"
#include "exec/exec-all.h"
#include "exec/ram_addr.h"
#include "accel/tcg/tb-internal.h"

/* PUSH ES, which is invalid in 64-bit code, and as short as any instruction */
#define OPCODE_TRAP 0x06

enum { UNSCANNED, AS_IT_IS, PATCHED, UNSAFE };
enum { BEFORE = 1, AFTER = 2 };

typedef struct Page {
    uint64_t copy:40; /* the page number of the patched one */
    uint64_t state:2;
    uint64_t missed:2; /* the neighbours that might change its scan */
    uint64_t granted:1; /* some page table may let the sandbox write it */
} Page;

struct CpCode {
    CpSandbox *box;
    CpIsa isa;
    Page *pages;
    ram_addr_t end;
    uint64_t generation;
    uint64_t changes;
};

/* For the hooks, whose callers have the replay lock or have stopped the VM */
static CpCode *current;

CpCode *cp_code_new(CpSandbox *box, const CpGuestRam *ram, const CpIsa *isa)
{
    current = g_new(CpCode, 1);
    *current = (CpCode) {
        .box = box,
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

static uint64_t copy_of(const Page *p)
{
    return (uint64_t)p->copy << TARGET_PAGE_BITS;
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

uint64_t cp_code_runnable(const CpCode *code, ram_addr_t page,
                          uint64_t physical)
{
    const Page *p = page_at(code, page);

    if (p->state == PATCHED) {
        return copy_of(p);
    }
    return p->state == AS_IT_IS ? physical : CP_NOT_RUNNABLE;
}

bool cp_code_is_unsafe(const CpCode *code, ram_addr_t page)
{
    return page_at(code, page)->state == UNSAFE && !page_at(code, page)->missed;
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

static void patch(uint8_t *copy, const uint8_t *data, const CpScan *scan)
{
    memcpy(copy, data, TARGET_PAGE_SIZE);
    for (unsigned i = 0; i < scan->count; i++) {
        copy[scan->traps[i]] = OPCODE_TRAP;
    }
}

static unsigned missing_neighbours(const CpCodePage *page)
{
    return (page->before ? 0 : BEFORE) | (page->after ? 0 : AFTER);
}

/* Returns whether the page is to run otherwise than before. */
static bool scan_page(CpCode *code, const CpCodePage *page)
{
    Page *p = page_at(code, page->offset);
    uint8_t copy[TARGET_PAGE_SIZE];
    unsigned state;
    CpScan scan;
    bool same;

    cp_scan_page(&code->isa, page->before, page->data, page->after, page->entry,
                 &scan);
    state = scan.unsafe ? UNSAFE : scan.count ? PATCHED : AS_IT_IS;
    same = state == p->state;
    if (state == PATCHED) {
        patch(copy, page->data, &scan);
        same = same && !memcmp(copy, cp_sandbox_host(code->box, copy_of(p)),
                               sizeof(copy));
    }
    if (!same) {
        forget_scan(code, p);
        protect(page->offset);
        p->state = state;
    }
    if (!same && state == PATCHED) {
        void *kept = memcpy(cp_sandbox_page(code->box), copy, sizeof(copy));

        p->copy = cp_sandbox_physical(code->box, kept) >> TARGET_PAGE_BITS;
    }
    p->missed = scan.provisional ? missing_neighbours(page) : 0;
    return !same;
}

bool cp_code_improve_scan(CpCode *code, const CpCodePage *page)
{
    return page_at(code, page->offset)->missed & ~missing_neighbours(page) &&
           scan_page(code, page);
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
