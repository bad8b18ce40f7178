/*
 * Levels of caches
 *
 * They are physically addressed, LRU and write-allocate, with no coherence and
 * no prefetching.  A level sees only the misses of the one above it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "cache.h"

Model model;

static void cache_empty(Cache *cache)
{
    memset(cache->lines, 0xff, cache->sets * cache->ways * sizeof(uint64_t));
}

static void add_caches(Level *level)
{
    int per_vcpu = level->above ? 1 : SIDES;
    Cache *caches = g_new0(Cache, level->shared ? 1 : model.vcpus * per_vcpu);

    level->sides = g_new0(Side, model.vcpus * SIDES);
    for (int i = 0; i < model.vcpus * SIDES; i++) {
        Cache *cache = &caches[level->shared ? 0 : i * per_vcpu / SIDES];
        Shape shape = i % SIDES == CODE ? level->code : level->data;
        uint64_t lines = shape.size >> level->line_bits;

        if (!cache->level) {
            *cache = (Cache) {
                .sets = lines / shape.ways,
                .ways = shape.ways,
                .lines = g_new(uint64_t, lines),
                .level = level,
                .known = g_new0(uint32_t, lines / shape.ways),
            };
            cache_empty(cache);
            g_ptr_array_add(model.caches, cache);
        }
        level->sides[i].cache = cache;
    }
}

static bool same_shape(Shape a, Shape b)
{
    return a.size == b.size && a.ways == b.ways;
}

Level *model_add(const Level *wanted)
{
    Level **link = wanted->above ? &wanted->above->below : &model.first;

    for (; *link; link = &(*link)->sibling) {
        if ((*link)->line_bits == wanted->line_bits &&
            (*link)->shared == wanted->shared &&
            same_shape((*link)->code, wanted->code) &&
            same_shape((*link)->data, wanted->data)) {
            return *link;
        }
    }
    *link = g_new(Level, 1);
    **link = *wanted;
    add_caches(*link);
    return *link;
}

static inline uint64_t row_of(const Cache *cache, uint64_t line)
{
    uint64_t mask = cache->sets - 1;

    return cache->sets & mask ? line % cache->sets : line & mask;
}

/* Returns the way that had @line, or the number of ways after a miss. */
static uint64_t touch(Cache *cache, uint64_t row, uint64_t line)
{
    uint64_t ways = cache->ways, *set = cache->lines + row * ways;
    uint64_t pushed = line;

    for (uint64_t way = 0; way < ways && pushed != NO_LINE; way++) {
        uint64_t old = set[way];

        set[way] = pushed;
        if (old == line) {
            return way;
        }
        pushed = old;
    }
    return ways;
}

/*
 * The access @arrives if it has missed in the level above.  That is @sure if
 * no earlier start of the run could have changed it.
 */
static void visit(Level *level, int index, uint64_t line, bool arrives,
                  bool sure)
{
    Side *side = &level->sides[index];
    Cache *cache = side->cache;
    uint64_t row = row_of(cache, line), way;
    bool missed, in_doubt;

    if (!sure) {
        state_forget(cache, row);
    }
    way = arrives ? touch(cache, row, line) : 0;
    if (way < cache->known[row]) {
        return;
    }
    missed = way == cache->ways;
    side->misses += missed && counting;
    in_doubt = cache->known[row] < cache->ways;
    if (in_doubt) {
        state_doubt(cache, row, line, index / SIDES, missed, sure);
    }
    for (level = level->below; level; level = level->sibling) {
        visit(level, index, line, missed, !in_doubt);
    }
}

void model_access(unsigned int vcpu, int kind, uint64_t address)
{
    int index = vcpu * SIDES + kind;

    for (Level *level = model.first; level; level = level->sibling) {
        const Cache *cache = level->sides[index].cache;
        uint64_t line = address >> level->line_bits;

        if (cache->lines[row_of(cache, line) * cache->ways] != line) {
            visit(level, index, line, true, true);
        }
    }
}

static void clear_counts(Level *level)
{
    for (; level; level = level->sibling) {
        for (int i = 0; i < model.vcpus * SIDES; i++) {
            level->sides[i].misses = 0;
        }
        clear_counts(level->below);
    }
}

void model_clear_counts(void)
{
    clear_counts(model.first);
}

void model_empty(void)
{
    for (unsigned i = 0; i < model.caches->len; i++) {
        cache_empty(model.caches->pdata[i]);
    }
}
