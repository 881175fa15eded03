/* Gives each communicator an id that is the same at all its members, with no message between them.
 *
 * MPI_COMM_WORLD has the job's id. Any other is made by a call that all members of its parent make in the same order,
 * so its id follows from the parent's, from how many were made before it, and from who is in it. One that descends from
 * a spawn or a connection has no id, and stays with the real MPI.
 */

#pragma once

#include <pthread.h>
#include <search.h>

#include "agreement.h"

/* A membership is kept as an attribute of its communicator. */
static int membership_key = MPI_KEYVAL_INVALID;

static bool is_running(void) {
    int finalized;
    return job.pid && PMPI_Finalized(&finalized) == MPI_SUCCESS && !finalized;
}

/* NULL if the communicator has no id. */
static struct membership *membership_of(MPI_Comm comm) {
    struct membership *member;
    int found = false;
    if (is_running() && comm != MPI_COMM_NULL) PMPI_Comm_get_attr(comm, membership_key, &member, &found);
    return found && member->entry->route != OUTSIDER ? member : NULL;
}

static struct membership shape_of(MPI_Comm comm) {
    struct membership shape = {0};
    int has_two_sides;
    PMPI_Comm_rank(comm, &shape.rank);
    PMPI_Comm_size(comm, &shape.size);
    PMPI_Comm_test_inter(comm, &has_two_sides);
    if (has_two_sides) PMPI_Comm_remote_size(comm, &shape.members);
    shape.members += shape.size;
    return shape;
}

static bool is_inter(const struct membership *member) { return member->members > member->size; }

/* A process's rank in MPI_COMM_WORLD, which is its rank on the fabric. `group_of` picks a side of the communicator. */
static int world_rank(int group_of(MPI_Comm, MPI_Group *), MPI_Comm comm, int rank) {
    MPI_Group group, world;
    int in_world = MPI_UNDEFINED;
    group_of(comm, &group);
    PMPI_Comm_group(MPI_COMM_WORLD, &world);
    PMPI_Group_translate_ranks(group, 1, &rank, world, &in_world);
    PMPI_Group_free(&group);
    PMPI_Group_free(&world);
    return in_world;
}

/* Stands for a communicator's processes in their order, and is the same on both its sides. It is 0 if one on this side
 * is of another job. */
static uint64_t digest(MPI_Comm comm) {
    struct membership shape = shape_of(comm);
    uint64_t local = 1, remote = 1;
    for (int rank = 0; rank < shape.size; rank++) {
        int in_world = world_rank(PMPI_Comm_group, comm, rank);
        local = in_world == MPI_UNDEFINED ? 0 : derive(local, in_world);
    }
    for (int rank = 0; rank < shape.members - shape.size; rank++)
        remote = derive(remote, world_rank(PMPI_Comm_remote_group, comm, rank));
    return is_inter(&shape) ? local + remote : local;
}

static struct membership *new_membership(uint64_t id, struct membership shape) {
    struct membership *member = allocate(1, sizeof *member);
    *member = (struct membership){id, entry_for(id), shape.rank, shape.size, .members = shape.members};
    return member;
}

static void set_id(MPI_Comm comm, uint64_t id) {
    if (id && comm != MPI_COMM_NULL) PMPI_Comm_set_attr(comm, membership_key, new_membership(id, shape_of(comm)));
}

static uint64_t next_child(struct membership *parent) { return parent ? derive(parent->id, ++parent->children) : 0; }

static int compare_tags(const void *a, const void *b) { return memcmp(a, b, sizeof(uint64_t)); }

/* Where only some of a parent's members take part, threads may make children at once, and only those with the same tag
 * are in order. */
static uint64_t next_tagged_child(struct membership *parent, uint64_t tag) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (!parent || !tag) return 0;
    struct counter { uint64_t tag, children; } *fresh = allocate(1, sizeof *fresh), **known;
    fresh->tag = tag;
    pthread_mutex_lock(&lock);
    if (!(known = tsearch(fresh, &parent->tagged_children, compare_tags))) abort_job("rank %d is out of memory", job.rank);
    if (*known != fresh) free(fresh);
    uint64_t id = derive(derive(parent->id, tag), ++(*known)->children);
    pthread_mutex_unlock(&lock);
    return id;
}

/* After a call by all members of `parent`, which may have made several children. */
static void adopt(MPI_Comm parent, MPI_Comm child) {
    uint64_t id = next_child(membership_of(parent));
    if (id && child != MPI_COMM_NULL) set_id(child, derive(id, digest(child)));
}

/* After a call by the child's members alone. */
static void adopt_tagged(MPI_Comm parent, uint64_t tag, MPI_Comm child) {
    struct membership *member = membership_of(parent);
    if (member && child != MPI_COMM_NULL) set_id(child, next_tagged_child(member, derive(digest(child), tag)));
}

/* The sides of an inter-communicator have no parent in common but their leaders' peer communicator. So before the call
 * each leader works out the id, and leaves it for its side in the entry that this gives. */
static struct comm_entry *announce_intercommunicator(MPI_Comm local, int leader, MPI_Comm peer, int remote_leader, int tag) {
    int rank = MPI_UNDEFINED;
    struct membership *side = membership_of(local), *link;
    struct comm_entry *entry = side ? entry_for(next_child(side)) : NULL;
    if (is_running() && local != MPI_COMM_NULL) PMPI_Comm_rank(local, &rank);
    if (rank != leader || !(link = membership_of(peer))) return entry;
    int other = world_rank(is_inter(link) ? PMPI_Comm_remote_group : PMPI_Comm_group, peer, remote_leader);
    uint64_t id = next_tagged_child(link, derive(derive(2, job.rank) + derive(2, other), tag));
    if (entry) entry->note = id;
    /* This side cannot be told the id, so the other must not use it. */
    else entry_for(id)->route = OUTSIDER;
    return entry;
}

static void adopt_intercommunicator(MPI_Comm local, struct comm_entry *announcement, MPI_Comm child) {
    if (!announcement) return;
    set_id(child, announcement->note);
    leave_entry(job.registry, announcement, membership_of(local)->members);
}

/* Whose duplicate this thread is asking for. */
static _Thread_local struct membership *original;

/* A duplicate gets its id here, since one that is made without blocking cannot be given an attribute yet. Open MPI also
 * copies attributes in MPI_Comm_create_group, where only some members would count the child. */
static int copy_membership(MPI_Comm comm, int key, void *extra, void *parent, void *child, int *is_copied) {
    (void)comm, (void)key, (void)extra;
    if ((*is_copied = parent == original)) *(void **)child = new_membership(next_child(original), *original);
    return MPI_SUCCESS;
}

/* Leaving counts as a call, so that members who wait on the fabric for this one do not wait for ever. */
static int free_membership(MPI_Comm comm, int key, void *value, void *extra) {
    (void)key, (void)extra;
    struct membership *member = value;
    if (member->entry->route == FABRIC) agree(member, FREED);
    if (member->at) detach(member->at);
    leave_entry(job.registry, member->entry, member->members);
    tdestroy(member->tagged_children, free);
    free(member->at);
    free(member);
    /* MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF, and comes to this oldest one last. */
    return comm == MPI_COMM_SELF ? PMPI_Comm_delete_attr(MPI_COMM_WORLD, membership_key) : MPI_SUCCESS;
}

/* Comes after MPI_Init. */
static void adopt_world(void) {
    if (job.pid) return;
    uint64_t id = settle_job();
    PMPI_Comm_create_keyval(copy_membership, free_membership, &membership_key, NULL);
    set_id(MPI_COMM_WORLD, derive(id, 0));
    set_id(MPI_COMM_SELF, derive(id, 1 + job.rank));
    job.pid = getpid();
}
