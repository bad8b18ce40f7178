/*
 * Telling which process of a Linux guest a vCPU is in
 *
 * Page tables alone would not do, since the next process gets the same ones.
 * But exec() leaves the program's name and 16 random bytes at the top of the
 * stack, and the auxiliary vector below them points to both.  That is Linux's
 * ABI, and takes no knowledge of the kernel's structures.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <xxhash.h>
#include "elf.h"
#include "qemu/bswap.h"
#include "qemu/cutils.h"
#include "qemu/units.h"
#include "internal.h"

#define PAGE CP_BLOCK_SIZE
#define RANDOM_SIZE 16
/* The vDSO and its data may lie above the stack. */
#define PAGES_ABOVE_STACK 16
/* Up to 6 MiB of arguments and environment come between top and vector. */
#define SEARCHED (7 * MiB)
/* Linux skips a random number of bytes below them, which get no memory. */
#define LONGEST_GAP (8 * KiB)
/* The name is followed by its own zero byte, and eight more. */
#define END_ZEROS 9
#define NAME_SPACE (PATH_MAX + END_ZEROS)
/* AT_RANDOM is at most this many entries before AT_EXECFN. */
#define ENTRIES_BETWEEN 8

/* A copy of the guest's memory from @low to @top, at the end of @bytes */
typedef struct Stack {
    uint8_t bytes[SEARCHED];
    uint64_t low, top;
} Stack;

static uint8_t *at(Stack *stack, uint64_t address)
{
    return stack->bytes + SEARCHED - (stack->top - address);
}

static bool ends_with_name(const uint8_t *page)
{
    static const uint8_t zeros[END_ZEROS];

    return page && page[PAGE - END_ZEROS - 1] &&
           !memcmp(page + PAGE - END_ZEROS, zeros, END_ZEROS);
}

static bool copy_next_page(CPUState *cpu, Stack *stack)
{
    CpUserPage page;
    uint64_t gap;

    if (!cp_vcpu_user_page(cpu, stack->low, &page) || !page.data) {
        return false;
    }
    gap = stack->low - page.virtual - PAGE;
    if (gap > LONGEST_GAP || stack->top - page.virtual > SEARCHED) {
        return false;
    }
    stack->low = page.virtual;
    memset(at(stack, stack->low + PAGE), 0, gap);
    memcpy(at(stack, stack->low), page.data, PAGE);
    return true;
}

/* Where the entry at @entry points to, if it has @type and that is above it. */
static uint64_t pointer(Stack *stack, uint64_t entry, int word, int type)
{
    uint64_t value;

    if (entry < stack->low || ldn_le_p(at(stack, entry), word) != type) {
        return 0;
    }
    value = ldn_le_p(at(stack, entry + word), word);
    return value > entry && value < stack->top - END_ZEROS ? value : 0;
}

static bool read_vector(Stack *stack, uint64_t entry, int word,
                        const char **name, const uint8_t **random)
{
    uint64_t address = pointer(stack, entry, word, AT_EXECFN);

    if (!address || stack->top - address > NAME_SPACE) {
        return false;
    }
    *name = (const char *)at(stack, address);
    for (int i = 1; i <= ENTRIES_BETWEEN && entry >= i * 2 * word; i++) {
        address = pointer(stack, entry - i * 2 * word, word, AT_RANDOM);
        if (address && stack->top - address >= RANDOM_SIZE) {
            *random = at(stack, address);
            return true;
        }
    }
    return false;
}

static bool read_stack(CPUState *cpu, uint64_t top, const char **name,
                       const uint8_t **random)
{
    static Stack stack;

    stack.low = stack.top = top;
    while (copy_next_page(cpu, &stack)) {
        /* A vector may reach into the page above, so look there again. */
        uint64_t end = MIN(stack.low + PAGE + ENTRIES_BETWEEN * 16, top - 16);

        for (uint64_t entry = stack.low; entry < end; entry += 4) {
            /* A 32-bit program has words of four bytes. */
            if (*at(&stack, entry) == AT_EXECFN &&
                (read_vector(&stack, entry, 8, name, random) ||
                 read_vector(&stack, entry, 4, name, random))) {
                return true;
            }
        }
    }
    return false;
}

const char *cp_process_find(CPUState *cpu, char id[CP_SPACE_ID_SIZE])
{
    CpUserPage page = { .virtual = UINT64_MAX };
    const uint8_t *random;
    const char *name;

    for (int i = 0; i <= PAGES_ABOVE_STACK &&
                    cp_vcpu_user_page(cpu, page.virtual, &page); i++) {
        if (ends_with_name(page.data) &&
            read_stack(cpu, page.virtual + PAGE, &name, &random)) {
            /* After a fork(), only the tables differ. */
            uint64_t hash = XXH3_64bits_withSeed(random, RANDOM_SIZE,
                                                 page.tables);

            snprintf(id, CP_SPACE_ID_SIZE, "p%016" PRIx64 "-%" PRIx64, hash,
                     page.anchor);
            return strrchr(name, '/') ? strrchr(name, '/') + 1 : name;
        }
    }
    return NULL;
}

bool cp_process_anchor(const char *id, uint64_t *anchor)
{
    const char *dash = strchr(id, '-');

    return dash && !qemu_strtou64(dash + 1, NULL, 16, anchor);
}
