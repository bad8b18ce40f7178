/*
 * A guest that rewrites pages and notices when its state is not of one instant.
 *
 * Every page of the area carries a stamp, made from the page's number and the
 * round that last wrote it.  The round is known from the registers and the
 * stack, so a page that is older or newer than those has the wrong stamp.
 * tests/rig/bare.py describes the parameters.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include "../../../guest/port.h"
#include "mailbox.h"

#define PAGE_WORDS      512
#define RANDOM_WORDS    256             /* the rest of a page compresses well */
#define PAGES_PER_MIB   256
#define WORK_CHUNK      2048            /* steps between looks at the TSC */
#define PORT_ADDRESS    0xe0000000
#define SHARED_ADDRESS  0xe0100000
#define ODD_CONSTANT    0x9e3779b97f4a7c15

/* The host reads the mailbox at any time, so it is volatile. */
typedef volatile CpuReport Report;
/* A check must read a page from memory, so its words are volatile too. */
typedef volatile uint64_t Word;

/* Volatile, as Report is. */
static volatile Mailbox *const mailbox = (Mailbox *)MAILBOX_ADDRESS;
static const int stamp_words[] = { 0, PAGE_WORDS / 2, PAGE_WORDS - 1 };
#define STAMPS (sizeof(stamp_words) / sizeof(stamp_words[0]))

/* Set by vCPU 0 before it sets @configured. */
static uint64_t base, area_pages, set_pages, stride, cpus, rounds, work;
static uint64_t gap_ticks, new_words, timeless, loop;

static _Atomic uint64_t configured, cpus_filled, cpus_finished;

static uint64_t parameter(const char *line, const char *key)
{
    for (; *line; line++) {
        const char *k = key, *p = line;
        uint64_t value = 0;

        while (*k && *k == *p) {
            k++;
            p++;
        }
        if (!*k) {
            while (*p >= '0' && *p <= '9') {
                value = value * 10 + (*p++ - '0');
            }
            return value;
        }
    }
    return 0;
}

static uint64_t gcd(uint64_t a, uint64_t b)
{
    return b ? gcd(b, a % b) : a;
}

static void configure(const char *line)
{
    base = parameter(line, " base=");
    area_pages = parameter(line, " mib=") * PAGES_PER_MIB;
    set_pages = parameter(line, " pages=");
    cpus = parameter(line, " cpus=");
    rounds = parameter(line, " rounds=");
    work = parameter(line, " work=");
    gap_ticks = parameter(line, " gap=");
    new_words = parameter(line, " noise=") ? PAGE_WORDS :
                parameter(line, " churn=") ? RANDOM_WORDS : 0;
    timeless = parameter(line, " timeless=");
    loop = parameter(line, " loop=");

    /* A coprime stride near the golden ratio scatters pages evenly. */
    stride = area_pages * 618 / 1000;
    while (gcd(stride, area_pages) != 1) {
        stride++;
    }
    if (parameter(line, " sweep=")) {
        set_pages = area_pages;
        stride = 1;
        rounds = 1;
    }

    /* RAM survives a reset. */
    for (unsigned i = 0; i < sizeof(Mailbox) / sizeof(uint64_t); i++) {
        ((Word *)mailbox)[i] = 0;
    }
    mailbox->cpus = cpus;
    mailbox->state = STATE_FILLING;
}

static void wait_for(_Atomic uint64_t *counter, uint64_t value)
{
    while (*counter < value) {
        __builtin_ia32_pause();
    }
}

/* One to one, so that different inputs never give equal stamps. */
static uint64_t mix(uint64_t x)
{
    x = (x ^ x >> 32) * ODD_CONSTANT;
    return x ^ x >> 29;
}

static Word *page_words(uint64_t page)
{
    return (uint64_t *)base + page * PAGE_WORDS;
}

static uint64_t stamp(uint64_t page, uint64_t round)
{
    return mix((round << 24 | page) + 1);
}

static void write_stamp(uint64_t page, uint64_t round)
{
    uint64_t seed = stamp(page, round);

    for (uint64_t i = 1; i < new_words; i++) {
        page_words(page)[i] = mix(seed + i);
    }
    for (unsigned i = 0; i < STAMPS; i++) {
        page_words(page)[stamp_words[i]] = seed;
    }
}

static void check_stamp(Report *report, uint64_t page, uint64_t round)
{
    for (unsigned i = 0; i < STAMPS; i++) {
        if (page_words(page)[stamp_words[i]] != stamp(page, round)) {
            report->mismatches++;
            return;
        }
    }
}

static void fill(uint64_t page)
{
    for (int i = 0; i < PAGE_WORDS; i++) {
        page_words(page)[i] =
            i < RANDOM_WORDS ? mix(~(page * PAGE_WORDS + i)) : page;
    }
    write_stamp(page, 0);
}

static uint64_t checksum(void)
{
    uint64_t sum = 0;

    for (uint64_t i = 0; i < area_pages * PAGE_WORDS; i++) {
        sum = (sum << 7 | sum >> 57) * ODD_CONSTANT + page_words(0)[i];
    }
    return sum;
}

/* xmm7 counts writes.  The compiler is told to leave SSE registers alone. */
static void count_write(Report *report)
{
    uint64_t count;

    asm volatile("movq %1, %%xmm6; paddq %%xmm6, %%xmm7; movq %%xmm7, %0"
                 : "=r"(count) : "r"(1ul));
    if (count != ++report->writes) {
        report->sse_mismatches++;
    }
}

static void watch_tsc(Report *report)
{
    Gap *ring = (Gap *)GAPS_ADDRESS + (report - mailbox->cpu) * GAPS_PER_CPU;
    uint64_t last = report->tsc, now;

    if (timeless) {
        return;
    }
    asm volatile("lfence" : : : "memory");
    now = __builtin_ia32_rdtsc();
    if (now < last) {
        report->tsc_backwards++;
    } else if (last && now - last > gap_ticks) {
        ring[report->gaps % GAPS_PER_CPU] = (Gap) { last, now - last };
        /* The host must not count an entry that is not there yet. */
        asm volatile("" : : : "memory");
        report->gaps++;
    }
    report->tsc = now;
}

/* Looks at the TSC as it goes, so that long work is not taken for a gap. */
static void compute(Report *report)
{
    uint64_t x = 1;

    watch_tsc(report);
    for (uint64_t left = work; left;) {
        uint64_t steps = left < WORK_CHUNK ? left : WORK_CHUNK;

        for (left -= steps; steps; steps--) {
            x = x * ODD_CONSTANT + 1;
            asm volatile("" : "+r"(x));
        }
        if (left) {
            watch_tsc(report);
        }
    }
}

static Word *port(unsigned offset)
{
    return (uint64_t *)(PORT_ADDRESS + (uint64_t)offset);
}

static uint64_t ask_port(uint64_t command)
{
    uint64_t status;

    *port(CP_PORT_COMMAND) = command;
    do {
        status = *port(CP_PORT_STATUS);
    } while (status == CP_PORT_BUSY);
    return status;
}

static void begin_loop(void)
{
    while (*port(CP_PORT_ID) != CP_PORT_MAGIC) {
        __builtin_ia32_pause();
    }
    ask_port(CP_PORT_CHECKPOINT);
}

/* The shared buffer counts the rounds, and what went wrong in them. */
static void end_loop(Report *report)
{
    Word *shared = (uint64_t *)SHARED_ADDRESS;

    shared[0]++;
    shared[1] += report->mismatches + report->sse_mismatches;
    ask_port(CP_PORT_ROLLBACK);
    shared[1]++;
}

static void rewrite_share(uint64_t cpu)
{
    Report *report = &mailbox->cpu[cpu];
    uint64_t first = set_pages * cpu / cpus, end = set_pages * (cpu + 1) / cpus;

    asm volatile("pxor %xmm7, %xmm7");
    if (loop) {
        begin_loop();
    }
    for (uint64_t round = 0; !rounds || round < rounds; round++) {
        for (uint64_t i = first; i < end; i++) {
            uint64_t page = i * stride % area_pages;

            check_stamp(report, page, round);
            write_stamp(page, round + 1);
            count_write(report);
            compute(report);
        }
        report->rounds = round + 1;
        if (loop) {
            end_loop(report);
        }
    }
    for (uint64_t i = first; i < end; i++) {
        check_stamp(report, i * stride % area_pages, rounds);
    }
}

void guest_main(uint64_t cpu, const char *command_line)
{
    if (cpu == 0) {
        configure(command_line);
        configured = 1;
    }
    wait_for(&configured, 1);

    if (cpu < cpus) {
        for (uint64_t page = cpu; page < area_pages; page += cpus) {
            fill(page);
        }
        if (++cpus_filled == cpus) {
            mailbox->state = STATE_RUNNING;
        }
        wait_for(&cpus_filled, cpus);
        rewrite_share(cpu);
        if (++cpus_finished == cpus) {
            mailbox->checksum = checksum();
            mailbox->state = STATE_DONE;
        }
    }
    for (;;) {
        __builtin_ia32_pause();
    }
}
