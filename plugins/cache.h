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

typedef struct Cache {
    uint64_t sets, ways;
    uint64_t *lines; /* each set from its latest line to its oldest */
    struct Level *level;

    /* For cache.state */
    uint32_t *known; /* of each set's latest lines, those beyond doubt */
    GArray *log;
    unsigned warm; /* entries at its start that are what a warm-up left */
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
    GPtrArray *caches; /* all of them, each after those above it */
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

/*
 * An access for which @row might have another answer if the run had begun
 * earlier.  Unless it is @sure, it might then not even get this far.
 */
void state_doubt(Cache *cache, uint64_t row, uint64_t line, unsigned int vcpu,
                 bool missed, bool sure);
/* Before an access that is not sure, which leaves the row's order in doubt */
void state_forget(Cache *cache, uint64_t row);
/* What follows is no warm-up. */
void state_begin(void);
/* A report has been made, after which the caches keep their lines. */
void state_split(void);
void state_write(void);
void state_clear(void);

#endif
