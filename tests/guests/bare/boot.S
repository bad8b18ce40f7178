/*
 * Take every vCPU from the multiboot loader to guest_main() in ring 3.
 *
 * Software KVM emulates ring 0 slowly and incompletely, so the page tables
 * are assembled in advance and nothing ever returns to ring 0.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#define MULTIBOOT_MAGIC 0x1badb002
#define MAPPED_GIB      32
#define MAX_CPUS        8
#define STACK_SHIFT     12
#define TRAMPOLINE      0x8000

#define KERNEL_CS32     0x08
#define KERNEL_CS       0x10
#define KERNEL_DS       0x18
#define USER_DS         0x2b
#define USER_CS         0x33

#define CR0_PE          0x00000001
#define CR0_PAGED       0x80010033      /* PG, WP, NE, ET, MP, PE */
#define CR4_PAE_SSE     0x620           /* OSXMMEXCPT, OSFXSR, PAE */
#define MSR_EFER        0xc0000080
#define EFER_LME        0x100
#define PTE_TABLE       0x27            /* accessed, user, writable, present */
#define PTE_2M          0xe7            /* also large and dirty */

#define APIC_SPURIOUS   0xfee000f0
#define APIC_ENABLE     0x1ff
#define APIC_ICR        0xfee00300
#define INIT_OTHERS     0xc4500
#define START_OTHERS    0xc4600

        .section .multiboot, "a"
        .long MULTIBOOT_MAGIC, 0, -MULTIBOOT_MAGIC

        .text
        .code32
        .globl start
start:
        mov 16(%ebx), %eax
        mov %eax, command_line
        mov $trampoline, %esi
        mov $TRAMPOLINE, %edi
        mov $(trampoline_end - trampoline), %ecx
        cld
        rep movsb
        movl $APIC_ENABLE, APIC_SPURIOUS
        movl $INIT_OTHERS, APIC_ICR
        movl $(START_OTHERS | TRAMPOLINE >> 12), APIC_ICR
        lgdt gdt_pointer
        ljmp $KERNEL_CS32, $protected_mode

        .code16
trampoline:
        lgdtl %cs:gdt_pointer - trampoline
        mov $CR0_PE, %eax
        mov %eax, %cr0
        ljmpl $KERNEL_CS32, $protected_mode
gdt_pointer:
        .word gdt_end - gdt - 1
        .long gdt
trampoline_end:

        .code32
protected_mode:
        mov $KERNEL_DS, %eax
        mov %eax, %ds
        mov %eax, %es
        mov %eax, %ss
        mov $1, %edi
        lock xadd %edi, cpus_started
        cmp $MAX_CPUS, %edi
        jae halt
        mov $CR4_PAE_SSE, %eax
        mov %eax, %cr4
        mov $pml4, %eax
        mov %eax, %cr3
        mov $MSR_EFER, %ecx
        mov $EFER_LME, %eax
        xor %edx, %edx
        wrmsr
        mov $CR0_PAGED, %eax
        mov %eax, %cr0
        ljmp $KERNEL_CS, $long_mode
halt:
        hlt
        jmp halt

        .code64
long_mode:
        mov %edi, %edi
        mov command_line, %esi
        lea 1(%rdi), %eax
        shl $STACK_SHIFT, %eax
        add $(stacks - 8), %eax
        mov %rax, %rsp
        push $USER_DS
        push %rax
        push $2                         /* flags: interrupts stay off */
        push $USER_CS
        push $guest_main
        iretq

        .data
        .balign 4096
        .globl pml4
pml4:
        .quad pdpt + PTE_TABLE
        .balign 4096
pdpt:
        .set i, 0
        .rept MAPPED_GIB
        .quad directories + i * 4096 + PTE_TABLE
        .set i, i + 1
        .endr
        .balign 4096
directories:
        .set i, 0
        .rept MAPPED_GIB * 512
        .quad i << 21 | PTE_2M
        .set i, i + 1
        .endr

gdt:
        .quad 0
        .quad 0x00cf9b000000ffff        /* KERNEL_CS32 */
        .quad 0x00af9b000000ffff        /* KERNEL_CS */
        .quad 0x00cf93000000ffff        /* KERNEL_DS */
        .quad 0
        .quad 0x00cff3000000ffff        /* USER_DS */
        .quad 0x00affb000000ffff        /* USER_CS */
gdt_end:

command_line:
        .long 0
cpus_started:
        .long 0

        .bss
        .balign 4096
stacks:
        .skip MAX_CPUS << STACK_SHIFT

        .section .note.GNU-stack, "", @progbits
