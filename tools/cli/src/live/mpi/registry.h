/* Where the ranks of one job agree without MPI: a file in the run's private folder, which each of them maps. It has
 * an entry for each of the job's communicators, under an id that is never 0. */

#pragma once

#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

enum { BUCKETS = 1 << 12, ENTRIES = 1 << 18 };

/* A call's number on its communicator, with the route that the first rank to reach it chose. */
struct choice {
    uint64_t call : 40, route : 4, rank : 20;
};

struct comm_entry {
    uint64_t id;
    uint32_t next, departures;
    /* The furthest call that any member has reached, as the bits of a `struct choice`. */
    _Atomic uint64_t latest;
    /* How often a member has entered an offloaded call. */
    _Atomic uint64_t arrivals;
    /* The id of an inter-communicator, from a leader to its side. */
    _Atomic uint64_t note;
    /* FABRIC, until a member finds that the communicator can have no group. */
    atomic_int route;
    atomic_bool has_failed;
};

struct registry {
    /* How many ranks have begun to start MPI, and the id that they then settled on. */
    atomic_int ranks;
    _Atomic uint64_t job;
    atomic_flag lock;
    /* Chains of entries by their index, which counts from 1. */
    uint32_t used, unused, buckets[BUCKETS];
    struct comm_entry entries[ENTRIES];
};

/* An id made of another and a number. Whatever comes of 0, which is no id, has none either. */
static uint64_t derive(uint64_t id, uint64_t number) {
    uint64_t mixed = id;
    for (int round = 0; round < 2; round++) {
        mixed = (mixed ^ mixed >> 32) * 0x9e3779b97f4a7c15u;
        mixed = (mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9u + number;
    }
    return id == 0 ? 0 : mixed ? mixed : 1;
}

static uint64_t derive_from_text(uint64_t id, const char *text) {
    while (text && *text) id = derive(id, *text++);
    return id;
}

/* All zeros is an empty registry, so it does not matter which rank makes the file. */
static struct registry *open_registry(const char *path) {
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    bool is_sized = file >= 0 && ftruncate(file, sizeof(struct registry)) == 0;
    void *memory = is_sized ? mmap(NULL, sizeof(struct registry), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
    if (file >= 0) close(file);
    return memory == MAP_FAILED ? NULL : memory;
}

/* Takes the lock, and finds the link that leads to this id, or else the end of its chain. */
static uint32_t *lock_link(struct registry *registry, uint64_t id) {
    while (atomic_flag_test_and_set(&registry->lock)) sched_yield();
    uint32_t *link = &registry->buckets[id % BUCKETS];
    while (*link && registry->entries[*link].id != id) link = &registry->entries[*link].next;
    return link;
}

/* The first member to ask makes the entry. Gives NULL if there is no room for it. */
static struct comm_entry *find_entry(struct registry *registry, uint64_t id) {
    uint32_t *link = lock_link(registry, id);
    if (!*link && (registry->unused || registry->used < ENTRIES - 1)) {
        *link = registry->unused ? registry->unused : ++registry->used;
        registry->unused = registry->entries[*link].next;
        registry->entries[*link] = (struct comm_entry){.id = id};
    }
    struct comm_entry *entry = *link ? &registry->entries[*link] : NULL;
    atomic_flag_clear(&registry->lock);
    return entry;
}

/* The last member to leave removes the entry. */
static void leave_entry(struct registry *registry, struct comm_entry *entry, uint32_t members) {
    uint32_t *link = lock_link(registry, entry->id), index = *link;
    if (++entry->departures == members) {
        *link = entry->next;
        entry->next = registry->unused;
        registry->unused = index;
    }
    atomic_flag_clear(&registry->lock);
}
