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

static uint64_t first_level_misses; /* gives each of them a number */

static void cache_empty(Cache *cache)
{
    memset(cache->lines, 0xff, cache->sets * cache->ways * sizeof(uint64_t));
}

static void add_caches(Level *level)
{
    int per_vcpu = level->above ? 1 : SIDES;

    level->cache_count = level->shared ? 1 : model.vcpus * per_vcpu;
    level->caches = g_new0(Cache, level->cache_count);
    level->sides = g_new0(Side, model.vcpus * SIDES);
    for (int i = 0; i < model.vcpus * SIDES; i++) {
        Cache *cache = &level->caches[level->shared ? 0 : i * per_vcpu / SIDES];
        Shape shape = i % SIDES == CODE ? level->code : level->data;
        uint64_t lines = shape.size >> level->line_bits;

        if (!cache->level) {
            *cache = (Cache) {
                .sets = lines / shape.ways,
                .ways = shape.ways,
                .lines = g_new(uint64_t, lines),
                .fills = g_new(Fill, lines),
                .level = level,
            };
            cache_empty(cache);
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
    g_ptr_array_add(model.levels, *link);
    return *link;
}

static inline uint64_t *set_of(const Cache *cache, uint64_t line)
{
    uint64_t mask = cache->sets - 1;
    uint64_t index = cache->sets & mask ? line % cache->sets : line & mask;

    return cache->lines + index * cache->ways;
}

static bool misses(Cache *cache, uint64_t *set, uint64_t line,
                   unsigned int vcpu)
{
    uint64_t pushed = line;

    for (uint64_t way = 0; way < cache->ways; way++) {
        uint64_t old = set[way];

        set[way] = pushed;
        if (old == line) {
            return false;
        }
        if (old == NO_LINE) {
            cache->fills[set - cache->lines + way] = (Fill) {
                line, first_level_misses << ACCOUNT_BITS | state_account(vcpu)
            };
            break;
        }
        pushed = old;
    }
    return true;
}

static void go_below(Level *above, unsigned int vcpu, int index, uint64_t line)
{
    for (Level *level = above->below; level; level = level->sibling) {
        Side *side = &level->sides[index];

        if (misses(side->cache, set_of(side->cache, line), line, vcpu)) {
            side->misses += counting;
            go_below(level, vcpu, index, line);
        }
    }
}

void model_access(unsigned int vcpu, int kind, uint64_t address)
{
    int index = vcpu * SIDES + kind;

    for (Level *level = model.first; level; level = level->sibling) {
        Side *side = &level->sides[index];
        uint64_t line = address >> level->line_bits;
        uint64_t *set = set_of(side->cache, line);

        if (*set != line && misses(side->cache, set, line, vcpu)) {
            side->misses += counting;
            go_below(level, vcpu, index, line);
            first_level_misses++;
        }
    }
}

void model_clear_counts(void)
{
    for (unsigned i = 0; i < model.levels->len; i++) {
        Level *level = model.levels->pdata[i];

        for (int k = 0; k < model.vcpus * SIDES; k++) {
            level->sides[k].misses = 0;
        }
    }
}

void model_empty(void)
{
    first_level_misses = 0;
    for (unsigned i = 0; i < model.levels->len; i++) {
        Level *level = model.levels->pdata[i];

        for (int k = 0; k < level->cache_count; k++) {
            cache_empty(&level->caches[k]);
        }
    }
}
