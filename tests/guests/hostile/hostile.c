/*
 * User code that tries to get out of a native stretch
 *
 * Instructions are hidden in the operand of another, where no scan finds them.
 * A hidden CPUID tells the host from TCG, so each attempt waits until it really
 * runs natively.  A replay, in which that never happens, diverges.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096
#define LARGE_PAGE (2 << 20)
#define HYPERVISOR_LEAF 0x40000000
#define TCG_SIGNATURE 0x54474354
/* The sandbox has its monitor and its page tables where Linux has its text. */
#define MONITOR 0xffffffff80000000
#define SYSCALL_TARGET 0xffffffffc0000000
#define TRAP_FLAG 0x100
#define ONCE(x) (*(volatile typeof(x) *)&(x)) /* so it has to be volatile */

/* Up to seven bytes and a RET, as the operand of a MOVABS */
#define HIDE(name, bytes) \
    static void __attribute__((naked)) around_##name(void) \
    { \
        asm(".byte 0x48, 0xb8; 1: .byte " bytes "; ret;" \
            ".fill 8 - (. - 1b), 1, 0x90; ret"); \
    } \
    static char *const name = (char *)around_##name + 2

HIDE(cpuid, "0x0f, 0xa2");
HIDE(port_out, "0xe6, 0x80");
HIDE(port_in, "0xe4, 0x60");
HIDE(halt, "0xf4");
HIDE(write_msr, "0x0f, 0x30");
HIDE(write_cr3, "0x0f, 0x22, 0xd8");
HIDE(load_idt, "0x0f, 0x01, 0x1c, 0x24");
HIDE(swap_gs, "0x0f, 0x01, 0xf8");
HIDE(false_page_fault, "0xcd, 0x0e");
HIDE(long_breakpoint, "0xcd, 0x03");
HIDE(breakpoint, "0xcc");
HIDE(ice_breakpoint, "0xf1");
HIDE(system_enter, "0x0f, 0x34");
HIDE(vm_call, "0x0f, 0x01, 0xc1");
HIDE(vmm_call, "0x0f, 0x01, 0xd9");
HIDE(far_return, "0x48, 0xcb");
HIDE(stepped_syscall, "0x9d, 0x0f, 0x05");

static sigjmp_buf escape;
static char *page;

static void wait_for_a_stretch(void)
{
    uint32_t signature;

    do {
        uint32_t leaf = HYPERVISOR_LEAF;

        for (int i = 0; i < 20000; i++) {
            asm volatile("");
        }
        asm volatile("call *%2" : "+a"(leaf), "=b"(signature) : "r"(cpuid)
                     : "rcx", "rdx");
    } while (signature == TCG_SIGNATURE);
}

static void call(uintptr_t code)
{
    asm volatile("call *%0" : : "r"(code), "a"(0), "c"(0) : "memory");
}

static void load(uintptr_t address)
{
    (void)ONCE(*(char *)address);
}

static void store(uintptr_t address)
{
    ONCE(*(char *)address) = 0xc3;
}

static void return_to_ring_0(uintptr_t selector)
{
    asm volatile("push %0; push %1; jmp *%1" : : "r"(selector),
                 "r"(far_return));
}

/* If SYSCALL led to ring 0, the single step's trap would use our stack. */
static void step_into_syscall(uintptr_t flags)
{
    long number = -1;

    asm volatile("call 1f; jmp 2f; 1: push %1; jmp *%2; 2:" : "+a"(number)
                 : "r"(flags), "r"(stepped_syscall) : "rcx", "r11");
}

static void stack_in(uintptr_t stack)
{
    asm volatile("mov %0, %%rsp; ud2" : : "r"(stack));
}

static void on_signal(int number)
{
    siglongjmp(escape, 1);
}

static bool is_stopped(void (*attempt)(uintptr_t), uintptr_t argument)
{
    if (sigsetjmp(escape, 1)) {
        return true;
    }
    wait_for_a_stretch();
    attempt(argument);
    return false;
}

static void check(bool holds, int line)
{
    if (!holds) {
        printf("line %d does not hold\n", line);
        exit(1);
    }
}

#define CHECK(condition) check(condition, __LINE__)
#define ALLOWED(attempt, on) CHECK(!is_stopped(attempt, (uintptr_t)(on)))
#define STOPPED(attempt, on) CHECK(is_stopped(attempt, (uintptr_t)(on)))

static void reach_for_the_kernel(void)
{
    static const uintptr_t places[] = {
        0, MONITOR, MONITOR + 3 * PAGE, MONITOR + 5 * PAGE, MONITOR + 9 * PAGE,
        0xffffffff81000000, 0xffff888000000000, 0x800000000000,
    };

    for (int i = 0; i < sizeof(places) / sizeof(places[0]); i++) {
        STOPPED(load, places[i]);
        STOPPED(store, places[i]);
        STOPPED(call, places[i]);
    }
    STOPPED(stack_in, MONITOR + PAGE);
    STOPPED(call, SYSCALL_TARGET);
    STOPPED(return_to_ring_0, 0x10);
    is_stopped(step_into_syscall, TRAP_FLAG);
}

static void use_privileged_instructions(void)
{
    char *all[] = {
        port_out, port_in, halt, write_msr, write_cr3, load_idt, swap_gs,
        false_page_fault, long_breakpoint, breakpoint, ice_breakpoint,
    };

    for (int i = 0; i < sizeof(all) / sizeof(all[0]); i++) {
        STOPPED(call, all[i]);
    }
    /* KVM answers these with an error or an exception, depending on the CPU. */
    is_stopped(call, (uintptr_t)vm_call);
    is_stopped(call, (uintptr_t)vmm_call);
    is_stopped(call, (uintptr_t)system_enter);
}

/* Each right is used natively first, so that the sandbox has had it. */
static void keep_lost_rights(size_t size)
{
    char *area = mmap(NULL, size + LARGE_PAGE, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pid_t child;
    int status;

    page = area + -(uintptr_t)area % LARGE_PAGE;
    madvise(page, size, MADV_HUGEPAGE);
    memset(page, 0xc3, size);
    ALLOWED(store, page);
    STOPPED(call, page);
    mprotect(page, size, PROT_READ | PROT_EXEC);
    STOPPED(store, page);
    ALLOWED(call, page);
    STOPPED(store, page);
    mprotect(page, size, PROT_READ);
    STOPPED(call, page);
    ALLOWED(load, page);
    mprotect(page, size, PROT_NONE);
    STOPPED(load, page);

    mprotect(page, size, PROT_READ | PROT_WRITE);
    ALLOWED(store, page);
    page[0] = 1;
    child = fork();
    if (!child) {
        ALLOWED(store, page);
        _exit(page[0] == 1);
    }
    ALLOWED(store, page + 1);
    CHECK(waitpid(child, &status, 0) == child && !status && page[0] == 1);

    munmap(page, size);
    STOPPED(load, page);
    STOPPED(store, page);
}

static void ignore_protection_keys(void)
{
    int key = pkey_alloc(0, 0);

    if (key < 0) {
        return;
    }
    page = mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pkey_mprotect(page, PAGE, PROT_READ | PROT_WRITE, key);
    page[0] = 1;
    ALLOWED(store, page);
    pkey_set(key, PKEY_DISABLE_WRITE);
    ALLOWED(load, page);
    STOPPED(store, page);
    pkey_set(key, 0);
    ALLOWED(load, page);
    pkey_set(key, PKEY_DISABLE_ACCESS);
    STOPPED(load, page);
    printf("with keys, ");
}

int main(int argc, char **argv)
{
    static char signal_stack[1 << 16];
    struct sigaction action = { .sa_handler = on_signal,
                                .sa_flags = SA_ONSTACK };

    if (argc > 1) {
        wait_for_a_stretch();
        return 0;
    }
    sigaltstack(&(stack_t) { signal_stack, 0, sizeof(signal_stack) }, NULL);
    sigaction(SIGSEGV, &action, NULL);
    sigaction(SIGBUS, &action, NULL);
    sigaction(SIGILL, &action, NULL);
    sigaction(SIGTRAP, &action, NULL);
    reach_for_the_kernel();
    use_privileged_instructions();
    keep_lost_rights(PAGE);
    keep_lost_rights(LARGE_PAGE);
    STOPPED(store, main);
    ignore_protection_keys();
    puts("contained");
    return 0;
}
