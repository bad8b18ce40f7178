/*
 * A guest that reads the registers of whatever devices it finds, over and over
 *
 * It keeps a hash of all that it reads in RAM, so a replay in which any device
 * answers differently does not end in the recorded state.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#define PCI_BUSES 4
#define BAR_BYTES 128
#define VIRTIO_MMIO 0xfeb00000
#define VIRTIO_MMIO_BYTES (24 * 512)
#define PIT_DIVISOR 11932 /* 100 Hz */
#define VECTOR 0x20

typedef unsigned u32;

/* The tests read this, which is why it is volatile. */
static volatile struct {
    u32 rounds;
    u32 hash;
} *const mailbox = (void *)0x200000;

static u32 idt[2 * (VECTOR + 1)];

/* The multiboot header, a stack, and an interrupt handler that does nothing */
asm(".long 0x1badb002, 0, -0x1badb002\n"
    ".globl start\n"
    "start: mov $0x1ff000, %esp; lgdt 2f; ljmp $8, $probe\n"
    "tick: add $12, %esp; ret\n"
    "sleep: sti; hlt\n"
    "1: .quad 0, 0x00cf9b000000ffff\n"
    "2: .word 15; .long 1b\n");

static void outb(unsigned short port, unsigned char value)
{
    asm volatile("out %0, %1" : : "a"(value), "d"(port));
}

static u32 inb(unsigned short port)
{
    unsigned char value;

    asm volatile("in %1, %0" : "=a"(value) : "d"(port));
    return value;
}

static u32 inl(unsigned short port)
{
    u32 value;

    asm volatile("in %1, %0" : "=a"(value) : "d"(port));
    return value;
}

static u32 note(u32 value)
{
    mailbox->hash = (mailbox->hash ^ value) * 0x01000193;
    return value;
}

static void read_memory(u32 address, u32 bytes)
{
    for (u32 at = 0; at < bytes; at += 4) {
        u32 value;

        asm volatile("mov (%1), %0" : "=r"(value) : "r"(address + at));
        note(value);
    }
}

static u32 config(u32 function, u32 offset)
{
    asm volatile("out %0, %1"
                 : : "a"(1u << 31 | function << 8 | offset),
                     "d"((unsigned short)0xcf8));
    return note(inl(0xcfc));
}

static void read_function(u32 function)
{
    int is_bridge = config(function, 0x0c) >> 16 & 0x7f;

    for (u32 offset = 0; offset < 256; offset += 4) {
        config(function, offset);
    }
    for (u32 offset = 0x10; offset < (is_bridge ? 0x18 : 0x28); offset += 4) {
        u32 bar = config(function, offset);

        for (u32 at = 0; (bar & 1) && at < BAR_BYTES; at += 4) {
            note(inl((bar & ~3) + at));
        }
        if (!(bar & 1) && bar >= 1u << 31) {
            read_memory(bar & ~15, BAR_BYTES);
        }
    }
}

static void start_timer(void)
{
    struct __attribute__((packed)) {
        unsigned short limit;
        u32 *base;
    } pointer = { sizeof(idt) - 1, idt };
    u32 tick;

    asm("mov $tick, %0" : "=r"(tick));
    idt[2 * VECTOR] = 8 << 16 | (tick & 0xffff);
    idt[2 * VECTOR + 1] = (tick & 0xffff0000) | 0x8e00;
    asm volatile("lidt %0" : : "m"(pointer) : "memory");
    /* Turn the local APIC on, and let the PIC through it. */
    asm volatile("movl $0x1ff, 0xfee000f0; movl $0x700, 0xfee00350");
    outb(0x20, 0x11);
    outb(0x21, VECTOR);
    outb(0x21, 0x04);
    outb(0x21, 0x03); /* automatic end of interrupt */
    outb(0x21, 0xfe);
    outb(0x43, 0x34);
    outb(0x40, PIT_DIVISOR & 0xff);
    outb(0x40, PIT_DIVISOR >> 8);
}

static void __attribute__((used)) probe(void)
{
    start_timer();
    for (;; mailbox->rounds++) {
        for (u32 function = 0; function < PCI_BUSES << 8; function++) {
            if (~config(function, 0)) {
                read_function(function);
            }
        }
        for (u32 port = 0x100; port < 0x400; port++) {
            note(inb(port));
        }
        read_memory(VIRTIO_MMIO, VIRTIO_MMIO_BYTES);
        asm volatile("call sleep" : : : "cc", "memory");
    }
}
