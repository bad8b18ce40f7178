/*
 * Mirroring the guest's page tables
 *
 * A mirror has those regions of 2 MiB in which a stretch has had a fault.  Each
 * keeps a copy of the guest's table, which is compared as a stretch begins.
 * That costs a fraction of a microsecond, and needs no hook in the guest's way.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/util/array.h"
#include "exec/ram_addr.h"
#include "mirror.h"
#include "qemu/lockable.h"

#define USER_ENTRY (PG_PRESENT_MASK | PG_USER_MASK | PG_ACCESSED_MASK)
#define TABLE_ENTRY (USER_ENTRY | PG_RW_MASK)
/* A root, and three tables below it */
#define PAGES_PER_FAULT 4

/*
 * With shadow paging, revoking an entry costs as much as using this many for
 * the first time.  So where many change, a new table is cheaper.
 */
#define REVOKE_COST 3
/* A page costs a fault when it is warmed again, and a large one no more. */
#define STILL_VISITS 24
#define STILL_VISITS_LARGE 2

#define FOR_EACH_INDEX(i) for (int i = 0; i < CP_TABLE_ENTRIES; i++)

typedef struct Region {
    uint64_t address;
    uint64_t *parent; /* the mirror's entry for all of it */
    uint64_t *table; /* KVM does not see it while @parent is a large page */

    /* What the guest had */
    uint64_t guest_entry;
    uint64_t guest_table[CP_TABLE_ENTRIES];

    /* For warm pages */
    uint64_t hash[CP_TABLE_ENTRIES];
    uint8_t still[CP_TABLE_ENTRIES];
} Region;

typedef struct Mirror {
    CpPaging paging;
    uint64_t *root;
    GPtrArray *regions;
    uint64_t generation; /* of the code */
    bool unlogged; /* it has run since its warm pages were last logged */
} Mirror;

struct CpMirrors {
    CpSandbox *box;
    const CpGuestRam *ram;
    CpCode *code;
    uint8_t *spare;
    uint64_t *spare_table;

    /* A migration's thread asks for the dirty pages too. */
    QemuMutex lock;
    GHashTable *all; /* by the guest's root */

    /* Of the stretch in progress */
    Mirror *active;
    GArray *cooled; /* the pages that were warm earlier in it */
    uint64_t *spare_parent; /* the entry that leads to @spare_table, or NULL */
};

static void mirror_free(void *mirror)
{
    g_ptr_array_unref(((Mirror *)mirror)->regions);
    g_free(mirror);
}

CpMirrors *cp_mirrors_new(CpSandbox *box, const CpGuestRam *ram, CpCode *code)
{
    CpMirrors *m = g_new(CpMirrors, 1);

    *m = (CpMirrors) {
        .box = box, .ram = ram, .code = code,
        .spare = cp_sandbox_page(box),
        .spare_table = cp_sandbox_page(box),
        .all = g_hash_table_new_full(g_int64_hash, g_int64_equal, NULL,
                                     mirror_free),
        .cooled = g_array_new(false, false, sizeof(uint64_t)),
    };
    m->spare_table[CP_SPARE_PAGE >> TARGET_PAGE_BITS] =
        cp_sandbox_physical(box, m->spare) | USER_ENTRY;
    qemu_mutex_init(&m->lock);
    return m;
}

void cp_mirrors_free(CpMirrors *m)
{
    cp_mirrors_log_dirty(m);
    g_hash_table_unref(m->all);
    g_array_unref(m->cooled);
    qemu_mutex_destroy(&m->lock);
    g_free(m);
}

static void log_page(const CpMirrors *m, uint64_t entry)
{
    cpu_physical_memory_set_dirty_range(
        cp_guest_ram_offset(m->ram, entry & PG_ADDRESS_MASK), TARGET_PAGE_SIZE,
        DIRTY_CLIENTS_NOCODE);
}

/* A large page has one dirty bit for all of its small ones. */
static void spread_dirty_bit(Region *r)
{
    if (*r->parent & PG_PSE_MASK && *r->parent & ~r->table[0] & PG_DIRTY_MASK) {
        FOR_EACH_INDEX(i) {
            r->table[i] |= PG_DIRTY_MASK;
            r->still[i] = 0;
        }
    }
}

/* The one entry that would do for all of @table, or 0. */
static uint64_t as_large_page(const Region *r, const uint64_t *table)
{
    uint64_t dirty = 0;

    if (!(r->guest_entry & PG_PSE_MASK) ||
        (table[0] & PG_ADDRESS_MASK) % CP_REGION_SIZE) {
        return 0;
    }
    FOR_EACH_INDEX(i) {
        if ((table[i] ^ (table[0] + i * TARGET_PAGE_SIZE)) & ~PG_DIRTY_MASK) {
            return 0;
        }
        dirty |= table[i] & PG_DIRTY_MASK;
    }
    return table[0] | dirty | PG_PSE_MASK;
}

/* Make @new the region's entries.  It takes at most one page of the pool. */
static void install(CpMirrors *m, Region *r, uint64_t *new)
{
    uint64_t large = as_large_page(r, new);
    bool was_table = *r->parent && !(*r->parent & PG_PSE_MASK);
    int revoked = 0, kept = 0;

    FOR_EACH_INDEX(i) {
        uint64_t old = r->table[i], page = old & PG_ADDRESS_MASK;
        bool same_page = page == (new[i] & PG_ADDRESS_MASK);

        new[i] |= large & PG_DIRTY_MASK;
        if (cp_entry_revokes(old, new[i])) {
            revoked++;
        } else {
            kept += old & PG_PRESENT_MASK;
        }
        if (old & PG_DIRTY_MASK && !(same_page && new[i] & PG_DIRTY_MASK)) {
            g_array_append_val(m->cooled, page);
            if (m->active->unlogged) {
                log_page(m, old);
            }
        }
        if (!same_page || !(old & PG_DIRTY_MASK)) {
            r->still[i] = 0;
        }
    }
    if (was_table && !large && (revoked - 1) * REVOKE_COST <= kept) {
        FOR_EACH_INDEX(i) {
            if (r->table[i] != new[i]) {
                cp_sandbox_set_entry(m->box, &r->table[i], new[i]);
            }
        }
        return;
    }
    if (was_table) {
        r->table = cp_sandbox_page(m->box);
    }
    memcpy(r->table, new, TARGET_PAGE_SIZE);
    cp_sandbox_set_entry(m->box, r->parent, large ?:
                         cp_sandbox_physical(m->box, r->table) | TABLE_ENTRY);
}

/* A change in the next region would go unseen, so assume the worst of it. */
static bool code_follows(const CpPaging *paging, const CpGuestRegion *region,
                         int index)
{
    return index == CP_TABLE_ENTRIES - 1 ||
           cp_entry_is_code(cp_paging_page(paging, region, index + 1));
}

/* The mirror's entry for a page of the guest's @region. */
static uint64_t derive(CpMirrors *m, const CpGuestRegion *region, int index,
                       uint64_t old)
{
    const uint64_t writable = PG_RW_MASK | PG_DIRTY_MASK;
    const CpPaging *paging = &m->active->paging;
    uint64_t guest = cp_paging_page(paging, region, index);
    uint64_t physical = guest & PG_ADDRESS_MASK;
    uint64_t entry = physical | USER_ENTRY | PG_NX_MASK;
    ram_addr_t page;

    if (!(guest & PG_ACCESSED_MASK)) {
        return 0;
    }
    page = cp_guest_ram_offset(m->ram, physical);
    if (page == RAM_ADDR_INVALID) {
        return 0;
    }
    if ((guest & writable) == writable && cp_code_grant_write(m->code, page)) {
        /* A new one begins warm, since it is likely to be written. */
        return old == (entry | PG_RW_MASK) ? old : entry | writable;
    }
    if (cp_entry_is_code(guest) &&
        cp_code_may_run(m->code, page, code_follows(paging, region, index))) {
        return entry & ~PG_NX_MASK;
    }
    return entry;
}

/* Derive the entries that the guest has changed, or @all.  False if none. */
static bool update(CpMirrors *m, Region *r, bool all)
{
    const CpPaging *paging = &m->active->paging;
    CpGuestRegion guest = cp_paging_region(paging, m->ram, r->address);
    uint64_t new[CP_TABLE_ENTRIES];

    all |= guest.entry != r->guest_entry;
    if (!all && (!guest.table ||
                 !memcmp(guest.table, r->guest_table, TARGET_PAGE_SIZE))) {
        return guest.entry;
    }
    spread_dirty_bit(r);
    FOR_EACH_INDEX(i) {
        int next = MIN(i + 1, CP_TABLE_ENTRIES - 1);

        new[i] = all || guest.table[i] != r->guest_table[i] ||
                 guest.table[next] != r->guest_table[next]
                 ? derive(m, &guest, i, r->table[i]) : r->table[i];
    }
    r->guest_entry = guest.entry;
    if (guest.table) {
        memcpy(r->guest_table, guest.table, TARGET_PAGE_SIZE);
    }
    install(m, r, new);
    return guest.entry;
}

static void update_all(CpMirrors *m, bool all)
{
    Mirror *mirror = m->active;

    all |= mirror->generation != cp_code_generation(m->code);
    mirror->generation = cp_code_generation(m->code);
    for (unsigned i = mirror->regions->len; i--;) {
        Region *r = mirror->regions->pdata[i];

        if (!update(m, r, all)) {
            cp_sandbox_set_entry(m->box, r->parent, 0);
            g_ptr_array_remove_index_fast(mirror->regions, i);
        }
    }
}

bool cp_mirrors_have_room(const CpMirrors *m, const CpPaging *paging)
{
    const Mirror *mirror = g_hash_table_lookup(m->all, &paging->root);

    /* Each region may need a new table, and another when its pages cool. */
    return cp_sandbox_pages_left(m->box) >=
           2 * ((mirror ? mirror->regions->len : 0) + PAGES_PER_FAULT);
}

const uint64_t *cp_mirrors_enter(CpMirrors *m, const CpPaging *paging)
{
    Mirror *mirror = g_hash_table_lookup(m->all, &paging->root);
    bool all;

    QEMU_LOCK_GUARD(&m->lock);
    if (!mirror) {
        mirror = g_new0(Mirror, 1);
        mirror->paging = *paging;
        mirror->root = cp_sandbox_root(m->box);
        mirror->regions = g_ptr_array_new_with_free_func(g_free);
        g_hash_table_insert(m->all, &mirror->paging.root, mirror);
    }
    all = memcmp(&mirror->paging, paging, sizeof(*paging));
    mirror->paging = *paging;
    m->active = mirror;
    update_all(m, all);
    g_array_set_size(m->cooled, 0);
    mirror->unlogged = true;
    return mirror->root;
}

void cp_mirrors_leave(CpMirrors *m)
{
    QEMU_LOCK_GUARD(&m->lock);
    if (m->spare_parent) {
        cp_sandbox_set_entry(m->box, g_steal_pointer(&m->spare_parent), 0);
    }
    m->active = NULL;
}

/* The mirror's entry for the region at @address. */
static uint64_t *parent_at(CpMirrors *m, uint64_t address)
{
    uint64_t *table = m->active->root;

    for (int shift = 39; shift > 21; shift -= 9) {
        uint64_t *entry = &table[extract64(address, shift, 9)];

        if (!*entry) {
            *entry = cp_sandbox_physical(m->box, cp_sandbox_page(m->box)) |
                     TABLE_ENTRY;
        }
        table = cp_sandbox_host(m->box, *entry & PG_ADDRESS_MASK);
    }
    return &table[extract64(address, 21, 9)];
}

uint8_t *cp_mirrors_map_spare(CpMirrors *m)
{
    if (cp_paging_region(&m->active->paging, m->ram, 0).entry) {
        return NULL;
    }
    m->spare_parent = parent_at(m, 0);
    *m->spare_parent = cp_sandbox_physical(m->box, m->spare_table) |
                       TABLE_ENTRY;
    return m->spare;
}

static Region *region_at(CpMirrors *m, uint64_t address)
{
    Region *r;

    FOR_EACH_POINTER(Region, known, m->active->regions) {
        if (known->address == address) {
            return known;
        }
    }
    r = g_new0(Region, 1);
    r->address = address;
    r->parent = parent_at(m, address);
    r->table = cp_sandbox_page(m->box);
    g_ptr_array_add(m->active->regions, r);
    return r;
}

uint64_t cp_mirrors_refresh(CpMirrors *m, uint64_t address)
{
    Region *r;

    assert(address < CP_USER_END);
    QEMU_LOCK_GUARD(&m->lock);
    r = region_at(m, ROUND_DOWN(address, CP_REGION_SIZE));
    if (m->active->generation != cp_code_generation(m->code)) {
        update_all(m, true);
    } else {
        update(m, r, true);
    }
    return r->table[extract64(address, TARGET_PAGE_BITS, 9)];
}

static void visit_region(CpMirrors *m, Region *r, CpWarmFunc *visit,
                         void *opaque)
{
    int limit = *r->parent & PG_PSE_MASK ? STILL_VISITS_LARGE : STILL_VISITS;
    uint64_t new[CP_TABLE_ENTRIES];
    bool cools = false;

    spread_dirty_bit(r);
    FOR_EACH_INDEX(i) {
        new[i] = r->table[i];
        if (!(new[i] & PG_DIRTY_MASK)) {
            continue;
        }
        if (visit(opaque, new[i] & PG_ADDRESS_MASK, &r->hash[i])) {
            r->still[i] = 0;
        } else if (r->still[i] < limit) {
            r->still[i]++;
        } else {
            new[i] &= ~PG_DIRTY_MASK;
            cools = true;
        }
    }
    if (cools) {
        install(m, r, new);
    }
}

void cp_mirrors_visit_warm(CpMirrors *m, CpWarmFunc *visit, void *opaque)
{
    QEMU_LOCK_GUARD(&m->lock);
    FOR_EACH_ELEMENT(uint64_t, page, m->cooled) {
        visit(opaque, *page, &(uint64_t) { 0 });
    }
    FOR_EACH_POINTER(Region, r, m->active->regions) {
        visit_region(m, r, visit, opaque);
    }
}

static void log_mirror(void *root, void *value, void *opaque)
{
    const CpMirrors *m = opaque;
    Mirror *mirror = value;

    if (!mirror->unlogged) {
        return;
    }
    mirror->unlogged = mirror == m->active;
    FOR_EACH_POINTER(Region, r, mirror->regions) {
        spread_dirty_bit(r);
        FOR_EACH_INDEX(i) {
            if (r->table[i] & PG_DIRTY_MASK) {
                log_page(m, r->table[i]);
            }
        }
    }
}

void cp_mirrors_log_dirty(CpMirrors *m)
{
    QEMU_LOCK_GUARD(&m->lock);
    g_hash_table_foreach(m->all, log_mirror, m);
}
