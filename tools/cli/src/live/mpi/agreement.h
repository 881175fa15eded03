/* Holds a communicator's members to one path through each call: all to the fabric, or all to the real MPI.
 *
 * They number their calls, and the first to reach one leaves its choice in the registry for the others to check. One
 * choice is enough to keep, because no member returns from an offloaded call before all have entered it.
 */

#pragma once

#include "job.h"

/* This rank's part in a communicator. Only one thread at a time may make a collective call on one, so it needs no lock. */
struct membership {
    /* The same at all members, and the key of the group. */
    uint64_t id;
    struct comm_entry *entry;
    /* `members` counts both sides of an inter-communicator. */
    int rank, size, members;
    uint64_t calls, offloaded;
    /* How many communicators were made from this one: by all its members, and by some of them under a tag. */
    uint64_t children;
    void *tagged_children;
    /* Made at the first call that is offloaded. */
    struct attachment *at;
    uint64_t group;
    /* Whether a recording has listed its ranks. */
    bool is_listed;
};

static void agree(struct membership *member, enum route route) {
    union { uint64_t bits; struct choice is; } ours = {.is = {++member->calls, route, job.rank}}, theirs = {member->entry->latest};
    while (theirs.is.call < ours.is.call)
        if (atomic_compare_exchange_weak(&member->entry->latest, &theirs.bits, ours.bits)) theirs = ours;
    bool is_same_call = theirs.is.call == ours.is.call;
    if ((route == FABRIC) != (is_same_call && theirs.is.route == FABRIC) && !member->entry->has_failed) {
        struct choice on = route == FABRIC ? ours.is : theirs.is, off = route == FABRIC ? theirs.is : ours.is;
        abort_job("ranks took different paths in collective %llu of a communicator: rank %d to the fabric, and rank %d not (%s)",
                  (unsigned long long)member->calls, (int)on.rank, (int)off.rank,
                  is_same_call ? REASONS[off.route] : "it is in a later call");
    }
    if (route == FABRIC) member->offloaded++, member->entry->arrivals++;
}

static bool have_all_entered(const struct membership *member) {
    return member->entry->arrivals >= member->offloaded * member->size;
}
