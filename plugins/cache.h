/*
 * What the files of the cache plugin share
 *
 * A geometry is one hierarchy of caches.  Geometries share the levels up to the
 * first in which they differ, so the levels form trees, and a sweep over the
 * last level simulates the others only once.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef PLUGINS_CACHE_H
#define PLUGINS_CACHE_H

#include "metrics.h"

#define NO_LINE UINT64_MAX
#define GEOMETRIES_MAX 64
/* Of a Fill's tag.  Account 0 is that of warm-ups. */
#define ACCOUNT_BITS 24

/* A miss that took a free way, and so might have been a hit after a warm-up */
typedef struct Fill {
    uint64_t line;
    uint64_t tag; /* a number for the access, above that of its account */
} Fill;

typedef struct Cache {
    uint64_t sets, ways;
    uint64_t *lines; /* each set from its latest line to its oldest */
    Fill *fills; /* those of each set, in their order */
    struct Level *level;
} Cache;

typedef struct Shape {
    uint64_t size, ways;
} Shape;

typedef struct Level {
    int depth; /* 1 for the first */
    int line_bits;
    Shape code, data; /* the same, except in the first level */
    bool shared; /* by all vCPUs */
    struct Level *above; /* NULL for the first */
    struct Level *below, *sibling; /* a list of those that its misses go to */

    Cache *caches;
    int cache_count;
    struct Side *sides; /* for each vCPU: that of code, then that of data */
} Level;

/* How one vCPU's code or data goes through a level */
typedef struct Side {
    Cache *cache;
    uint64_t misses;
} Side;

enum { CODE, DATA, SIDES };

typedef struct Metric {
    const Level *level; /* NULL for the number of accesses */
    bool sides[SIDES];
} Metric;

typedef struct Model {
    int vcpus;
    Level *first; /* a list */
    GPtrArray *levels; /* all of them, each after the one above it */
    int smallest_line_bits;
    GArray *metrics;
    GPtrArray *names; /* of the metrics, and a NULL */
    GString *settings; /* a line for each geometry, with all its options */
} Model;

extern Model model;
/* 0 during a warm-up, or else 1 */
extern uint64_t counting;

/* cache-options.c: build the model, or complain. */
bool model_parse(int argc, char **argv);

/* cache-model.c */

/* Find the level that is like @wanted, or add it. */
Level *model_add(const Level *wanted);
void model_access(unsigned int vcpu, int side, uint64_t address);
void model_clear_counts(void);
void model_empty(void);

/* cache-state.c */

/* The account that a miss of @vcpu goes to now */
uint64_t state_account(unsigned int vcpu);
/* A report has been made, after which the caches keep their lines. */
void state_split(void);
void state_write(void);
void state_clear(void);

#endif
