/*
 * Firmware that does in ring 0 what a byte of the CMOS tells it to
 *
 * A load takes that byte back, and a reset does not.  tests/rig/firmware.py
 * has the same numbers.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#define CMOS_ORDER      0x40
#define CMOS_OTHER      0x41

/* Its report */
#define BOOTS           0x500
#define ROUNDS          0x504
#define STUCK           0x508           /* rounds after an order with no end */
#define VENDOR          0x50c
#define INTERRUPTED_AT  0x510
#define TSC_PAGE        0x514
#define TIMER_COUNT     0x518
#define DEADLINE        0x51c           /* 1 armed, 2 on time, 3 too early */

#define MSR_APIC_BASE   0x1b
#define MSR_DEADLINE    0x6e0
#define MSR_SPURIOUS    0x80f           /* the x2APIC's */
#define MSR_PENDING     0x822           /* bit 0 is TIMER_VECTOR */
#define MSR_TIMER       0x832
#define MSR_TIMER_START 0x838
#define MSR_TIMER_COUNT 0x839
#define MSR_TIMER_SCALE 0x83e
#define MSR_TSC_PAGE    0x40000021      /* Hyper-V's */
#define MSR_EFER        0xc0000080
#define MSR_HOST_SAVE   0xc0010117
#define X2APIC_ON       0xfee00d00
#define APIC_ENABLE     0x1ff
#define TIMER_VECTOR    0x40
#define TIMER_PERIODIC  0x20000
#define TIMER_DEADLINE  0x40000
#define DIVIDE_BY_128   0xa
#define EFER_SVME       0x1000
#define CR0_PAGED       0x80000011
#define CR4_PSE         0x10
#define VMCB            0x10000

        .macro outbyte port, value
        mov $\value, %al
        out %al, $\port
        .endm

        .macro set_msr number, value
        mov $\number, %ecx
        mov $\value, %eax
        xor %edx, %edx
        wrmsr
        .endm

        .code16
        .globl start
start:
        mov $0x7000, %sp
        incl BOOTS
round:
        xor %eax, %eax
        cpuid
        mov %ebx, VENDOR
        incl ROUNDS
        outbyte 0x70, CMOS_ORDER
        in $0x71, %al
        movzbw %al, %bx
        add %bx, %bx
        jmp *%cs:orders(%bx)
orders:
        .word round, reset, select_other, raise_interrupt, read_tsc_page
        .word set_tsc_page, enable_svm, enter_guest
        .word start_one_shot, start_periodic, set_deadline

reset:
        mov $0xcf9, %dx
        mov $6, %al
        out %al, %dx
stuck:
        incl STUCK
        jmp stuck

select_other:
        outbyte 0x70, CMOS_OTHER
        outbyte 0x71, 0x5a
        outbyte 0x70, CMOS_ORDER
        in $0x71, %al
        outbyte 0x70, CMOS_OTHER
        jmp stuck

/* The timer's interrupt then waits, until gdb moves us to the STI below. */
raise_interrupt:
        set_msr MSR_APIC_BASE, 0
        movl $interrupt + 0xf0000000, 8 * 4
        outbyte 0x20, 0x11
        outbyte 0x21, 0x08
        outbyte 0x21, 0x04
        outbyte 0x21, 0x01
        outbyte 0x21, 0xfe
        outbyte 0x43, 0x34
        outbyte 0x40, 0
        outbyte 0x40, 0x10
1:      in $0x20, %al
        test $1, %al
        jz 1b
        jmp stuck
interrupt:
        popw INTERRUPTED_AT
        jmp stuck

set_tsc_page:
        set_msr MSR_TSC_PAGE, 0x9001
read_tsc_page:
        mov $MSR_TSC_PAGE, %ecx
        rdmsr
        mov %eax, TSC_PAGE
        jmp round

enable_svm:
        set_msr MSR_EFER, EFER_SVME
        set_msr MSR_HOST_SAVE, 0x20000
        jmp round

/* The guest is in real mode, and never leaves. */
enter_guest:
        mov $VMCB >> 4, %ax
        mov %ax, %ds
        movl $1, 0x10                   /* intercept VMRUN */
        movl $1, 0x58                   /* ASID */
        movl $0x009bf000, 0x410         /* CS */
        movl $0xffff, 0x414
        movl $0xf0000, 0x418
        movl $0x00930000, 0x430         /* DS */
        movl $0xffff, 0x434
        movl $EFER_SVME, 0x4d0
        movl $0x10, 0x558               /* CR0 */
        movl $2, 0x570                  /* flags */
        movl $stuck, 0x578
        /* KVM allows VMRUN only with paging, so map the first large page. */
        movl $0x83, 0x1000
        mov $VMCB + 0x1000, %eax
        mov %eax, %cr3
        mov $CR4_PSE, %eax
        mov %eax, %cr4
        mov $CR0_PAGED, %eax
        mov %eax, %cr0
        mov $VMCB, %eax
        addr32 vmrun
        hlt

        .macro start_timer mode
        set_msr MSR_APIC_BASE, X2APIC_ON
        set_msr MSR_SPURIOUS, APIC_ENABLE
        set_msr MSR_TIMER_SCALE, DIVIDE_BY_128
        set_msr MSR_TIMER, \mode+TIMER_VECTOR
        set_msr MSR_TIMER_START, 0xffffffff
        jmp watch_timer
        .endm

start_one_shot:
        start_timer 0
start_periodic:
        start_timer TIMER_PERIODIC
watch_timer:
        mov $MSR_TIMER_COUNT, %ecx
        rdmsr
        mov %eax, TIMER_COUNT
        incl STUCK
        jmp watch_timer

/* It is 2^32 ticks of the TSC away. */
set_deadline:
        set_msr MSR_APIC_BASE, X2APIC_ON
        set_msr MSR_SPURIOUS, APIC_ENABLE
        set_msr MSR_TIMER, TIMER_DEADLINE+TIMER_VECTOR
        rdtsc
        inc %edx
        mov %eax, %esi
        mov %edx, %edi
        mov $MSR_DEADLINE, %ecx
        wrmsr
        movl $1, DEADLINE
        mov $MSR_PENDING, %ecx
1:      rdmsr
        test $1, %al
        jz 1b
        rdtsc
        sub %esi, %eax
        sbb %edi, %edx
        adcl $1, DEADLINE
        jmp stuck

        .org 0x800
        sti
        nop
        jmp .

        .org 0xfff0
        ljmp $0xf000, $start
        .org 0x10000
