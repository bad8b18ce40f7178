/*
 * Running the code page with all registers taken from "machine"
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#define REGS (machine + 16 * 32)
#define FLAGS (REGS + 16 * 8)
#define MXCSR (FLAGS + 8)
#define ALL_VECTORS 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#define ALL_REGS rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, \
                 r8, r9, r10, r11, r12, r13, r14, r15

    .globl enter, leave
    .text
enter:
    .irp r, rbx, rbp, r12, r13, r14, r15
    push %\r
    .endr
    mov %rsp, own_stack(%rip)
    cmpb $0, has_avx(%rip)
    je 1f
    .irp n, ALL_VECTORS
    vmovdqu machine + 32 * \n(%rip), %ymm\n
    .endr
    jmp 2f
1:  .irp n, ALL_VECTORS
    movdqu machine + 32 * \n(%rip), %xmm\n
    .endr
2:  ldmxcsr MXCSR(%rip)
    push FLAGS(%rip)
    popf
    offset = 0
    .irp r, ALL_REGS
    mov REGS + offset(%rip), %\r
    offset = offset + 8
    .endr
    jmp *code_page(%rip)

leave:
    offset = 0
    .irp r, ALL_REGS
    mov %\r, REGS + offset(%rip)
    offset = offset + 8
    .endr
    mov own_stack(%rip), %rsp
    pushf
    pop FLAGS(%rip)
    cld
    stmxcsr MXCSR(%rip)
    cmpb $0, has_avx(%rip)
    je 1f
    .irp n, ALL_VECTORS
    vmovdqu %ymm\n, machine + 32 * \n(%rip)
    .endr
    vzeroupper
    jmp 2f
1:  .irp n, ALL_VECTORS
    movdqu %xmm\n, machine + 32 * \n(%rip)
    .endr
2:  .irp r, r15, r14, r13, r12, rbp, rbx
    pop %\r
    .endr
    ret

    .lcomm own_stack, 8
    .section .note.GNU-stack, "", @progbits
