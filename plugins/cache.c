/*
 * Counting cache misses
 *
 * Each vCPU has an instruction and a data cache, and all share a second level.
 * They are physically addressed, LRU and write-allocate, with no coherence and
 * no prefetching.  An access counts for the line of its first byte, and a miss
 * in the second level for the vCPU that made it.
 *
 * After run-to-cp, qemu-lab uses cache.state to subtract a cold start's misses.
 * It has little-endian 64-bit integers: the number of caches, and then the
 * second level and each vCPU's instruction and data cache.  A cache is its
 * number of sets and of ways; how many lines each set has; the lines that
 * filled each, in their order, with the vCPU and UNCOUNTED in their upper bits;
 * and those that each has now, latest first.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "common.h"

#define NO_LINE UINT64_MAX
#define UNCOUNTED (1ULL << 63) /* marks a line that came in during a warm-up */
#define VCPU_SHIFT 48
#define STATE_NAME "cache.state"
#define LINES_MAX (1 << 26)

enum { LINE, L1I_SIZE, L1I_WAYS, L1D_SIZE, L1D_WAYS, L2_SIZE, L2_WAYS };

static Number options[] = {
    [LINE] = { "line", 64 },
    [L1I_SIZE] = { "l1i-size", 32 << 10 },
    [L1I_WAYS] = { "l1i-ways", 8 },
    [L1D_SIZE] = { "l1d-size", 32 << 10 },
    [L1D_WAYS] = { "l1d-ways", 8 },
    [L2_SIZE] = { "l2-size", 2 << 20 },
    [L2_WAYS] = { "l2-ways", 16 },
};

enum { L1I_MISSES, L1D_ACCESSES, L1D_MISSES, L2_MISSES, METRICS };

static const char *const names[] = {
    [L1I_MISSES] = "l1i-misses",
    [L1D_ACCESSES] = "l1d-accesses",
    [L1D_MISSES] = "l1d-misses",
    [L2_MISSES] = "l2-misses",
    NULL
};

typedef struct Cache {
    uint64_t *lines; /* each set from its latest line to its oldest */
    uint64_t set_mask;
    uint64_t ways;
    uint64_t *first; /* the lines that found a free way, for each set */
} Cache;

typedef struct Core {
    Cache l1i, l1d;
    uint64_t metrics[METRICS];
    uint64_t mark; /* its index, as it is in Cache.first */
} Core;

static Core *cores;
static Cache l2;
static int vcpus;
static int line_bits;
static bool run_to_cp_began;
static uint64_t counting = 1; /* 0 during a warm-up; added to the metrics */
/* Outside run-to-cp, each vCPU may have a thread. */
static bool threaded;
static GMutex lock;

static bool is_power_of_2(uint64_t value)
{
    return value && !(value & (value - 1));
}

static void cache_empty(Cache *cache)
{
    for (uint64_t i = 0; i < (cache->set_mask + 1) * cache->ways; i++) {
        cache->lines[i] = NO_LINE;
    }
}

/* @size points into options[], where the cache's number of ways comes next. */
static bool cache_init(Cache *cache, const Number *size)
{
    uint64_t lines = size->value >> line_bits;
    uint64_t ways = size[1].value;

    if (!ways || lines > LINES_MAX || !is_power_of_2(lines / ways) ||
        (lines / ways * ways) << line_bits != size->value) {
        fprintf(stderr, "Plugin cache: %s must be line times %s times a power "
                "of 2, and at most 2^26 lines\n", size->name, size[1].name);
        return false;
    }
    cache->lines = g_new(uint64_t, lines);
    cache->set_mask = lines / ways - 1;
    cache->ways = ways;
    cache->first = g_new(uint64_t, lines);
    cache_empty(cache);
    return true;
}

static bool misses(const Core *core, Cache *cache, uint64_t line)
{
    uint64_t *set = cache->lines + (line & cache->set_mask) * cache->ways;
    uint64_t pushed = line;

    for (uint64_t way = 0; way < cache->ways; way++) {
        uint64_t old = set[way];

        set[way] = pushed;
        if (old == line) {
            return false;
        }
        if (old == NO_LINE) {
            cache->first[set - cache->lines + way] =
                line | core->mark | (counting ? 0 : UNCOUNTED);
            break;
        }
        pushed = old;
    }
    return true;
}

static inline void touch(Core *core, int metric, uint64_t line)
{
    bool data = metric == L1D_MISSES;

    if (threaded) {
        g_mutex_lock(&lock);
    }
    core->metrics[L1D_ACCESSES] += data & counting;
    if (misses(core, data ? &core->l1d : &core->l1i, line)) {
        core->metrics[metric] += counting;
        core->metrics[L2_MISSES] += misses(core, &l2, line) & counting;
    }
    if (threaded) {
        g_mutex_unlock(&lock);
    }
}

static void fetch(unsigned int vcpu, void *line)
{
    touch(&cores[vcpu], L1I_MISSES, (uintptr_t)line);
}

static void access_data(unsigned int vcpu, qemu_plugin_meminfo_t info,
                        uint64_t virtual, void *unused)
{
    struct qemu_plugin_hwaddr *where = qemu_plugin_get_hwaddr(info, virtual);

    if (where && !qemu_plugin_hwaddr_is_io(where)) {
        touch(&cores[vcpu], L1D_MISSES,
              qemu_plugin_hwaddr_phys_addr(where) >> line_bits);
    }
}

/*
 * A stock QEMU does not tell where code is in the guest's RAM.  Its address in
 * the host is as unique, and has the same low bits, which choose the set.
 */
static uint64_t code_address(const struct qemu_plugin_insn *insn)
{
    uint64_t virtual = qemu_plugin_insn_vaddr(insn);

    if (qemu_cp_plugin.host) {
        return qemu_cp_plugin.host->physical_address(virtual);
    }
    return (uintptr_t)qemu_plugin_insn_haddr(insn) ?: virtual;
}

/*
 * Fetch once for each line that the block covers.  A repeated fetch would hit
 * and change nothing, so the counts do not depend on where TCG ends its blocks.
 */
static void translate(qemu_plugin_id_t id, struct qemu_plugin_tb *tb)
{
    size_t count = qemu_plugin_tb_n_insns(tb);
    uint64_t previous = NO_LINE;

    for (size_t i = 0; i < count; i++) {
        struct qemu_plugin_insn *insn = qemu_plugin_tb_get_insn(tb, i);
        uint64_t address = qemu_plugin_insn_vaddr(insn);

        if (address >> line_bits != previous) {
            uintptr_t line = code_address(insn) >> line_bits;

            qemu_plugin_register_vcpu_insn_exec_cb(
                insn, fetch, QEMU_PLUGIN_CB_NO_REGS, (void *)line);
            previous = address >> line_bits;
        }
        qemu_plugin_register_vcpu_mem_cb(insn, access_data,
                                         QEMU_PLUGIN_CB_NO_REGS,
                                         QEMU_PLUGIN_MEM_RW, NULL);
    }
}

static void begin(bool warm_up)
{
    counting = !warm_up;
    threaded = false;
    run_to_cp_began = true;
}

static void write_cache(const Cache *cache, FILE *file)
{
    uint64_t sets = cache->set_mask + 1, ways = cache->ways;
    uint64_t shape[] = { sets, ways };
    const uint64_t *arrays[] = { cache->first, cache->lines };
    g_autofree uint64_t *filled = g_new0(uint64_t, sets);

    for (uint64_t at = 0; at < sets * ways; at++) {
        filled[at / ways] += cache->lines[at] != NO_LINE;
    }
    fwrite(shape, sizeof(shape), 1, file);
    fwrite(filled, sizeof(uint64_t), sets, file);
    for (size_t i = 0; i < G_N_ELEMENTS(arrays); i++) {
        for (uint64_t set = 0; set < sets; set++) {
            fwrite(arrays[i] + set * ways, sizeof(uint64_t), filled[set], file);
        }
    }
}

static void write_state(void)
{
    FILE *file = create_file(STATE_NAME);
    uint64_t caches = 1 + 2 * vcpus;

    fwrite(&caches, sizeof(caches), 1, file);
    write_cache(&l2, file);
    for (int i = 0; i < vcpus; i++) {
        write_cache(&cores[i].l1i, file);
        write_cache(&cores[i].l1d, file);
    }
    close_file(file, STATE_NAME);
}

static uint64_t value(int vcpu, int metric)
{
    return cores[vcpu].metrics[metric];
}

void qemu_cp_plugin_report(void)
{
    write_metrics("cache", names, value);
    if (run_to_cp_began) {
        write_state();
    }
    cache_empty(&l2);
    for (Core *core = cores; core < cores + vcpus; core++) {
        cache_empty(&core->l1i);
        cache_empty(&core->l1d);
        memset(core->metrics, 0, sizeof(core->metrics));
    }
}

CpPlugin qemu_cp_plugin = { .begin = begin };

QEMU_PLUGIN_EXPORT int qemu_plugin_install(qemu_plugin_id_t id,
                                           const qemu_info_t *info, int argc,
                                           char **argv)
{
    if (!parse_options("cache", argc, argv, options, G_N_ELEMENTS(options))) {
        return -1;
    }
    if (!is_power_of_2(options[LINE].value) || options[LINE].value > 4096) {
        fprintf(stderr, "Plugin cache: line must be a power of 2 up to 4096\n");
        return -1;
    }
    line_bits = __builtin_ctzll(options[LINE].value);
    vcpus = info->system.max_vcpus;
    threaded = vcpus > 1;
    cores = g_new0(Core, vcpus);
    if (!cache_init(&l2, &options[L2_SIZE])) {
        return -1;
    }
    for (int i = 0; i < vcpus; i++) {
        cores[i].mark = (uint64_t)i << VCPU_SHIFT;
        if (!cache_init(&cores[i].l1i, &options[L1I_SIZE]) ||
            !cache_init(&cores[i].l1d, &options[L1D_SIZE])) {
            return -1;
        }
    }
    qemu_plugin_register_vcpu_tb_trans_cb(id, translate);
    report_at_exit(id);
    return 0;
}
