/* Gives each communicator an id that is the same at all its members, with no message through MPI.
 *
 * MPI_COMM_WORLD has the job's id. Any other is made by a call that all members of its parent make in the same order,
 * so its id follows from the parent's, from how many were made before it, and from who is in it. One that descends from
 * a spawn or a connection has no id, and stays with the real MPI.
 */

#pragma once

#include <search.h>

#include "group.h"

/* A membership is kept as an attribute of its communicator. */
static int membership_key = MPI_KEYVAL_INVALID;

/* The communicators that this thread is freeing. The program's callbacks may still use them, and MPICH would then look
 * for the attribute among some that it has freed. */
static _Thread_local struct freeing {
    MPI_Comm comm;
    struct membership *member;
    struct freeing *outer;
} *freeing;

/* NULL if the communicator has no id. */
static struct membership *membership_of(MPI_Comm comm) {
    struct membership *member;
    int found = false;
    if (!job.id || job.fallback == NO_WORLD || comm == MPI_COMM_NULL) return NULL;
    for (struct freeing *one = freeing; one; one = one->outer)
        if (one->comm == comm) return one->member;
    PMPI_Comm_get_attr(comm, membership_key, &member, &found);
    return found ? member : NULL;
}

static int free_communicator(int real(MPI_Comm *), MPI_Comm *comm) {
    struct freeing own = {comm ? *comm : MPI_COMM_NULL, comm ? membership_of(*comm) : NULL, freeing};
    if (own.member) own.member->users++;
    freeing = &own;
    int error = real(comm);
    freeing = own.outer;
    if (own.member) drop_membership(own.member);
    return error;
}

/* The ranks in MPI_COMM_WORLD, which are those on the fabric, of one side of a communicator. The caller frees them. */
static int *world_ranks(int group_of(MPI_Comm, MPI_Group *), MPI_Comm comm, int *size) {
    MPI_Group group, world;
    group_of(comm, &group);
    PMPI_Comm_group(MPI_COMM_WORLD, &world);
    PMPI_Group_size(group, size);
    int *ranks = allocate(2 * *size, sizeof *ranks), *own = ranks + *size;
    for (int rank = 0; rank < *size; rank++) own[rank] = rank;
    PMPI_Group_translate_ranks(group, *size, own, world, ranks);
    PMPI_Group_free(&group);
    PMPI_Group_free(&world);
    return ranks;
}

static void join_communicator(struct membership *member, MPI_Comm comm) {
    if (member->group) return;
    int size, *ranks = world_ranks(PMPI_Comm_group, comm, &size);
    join(member, ranks);
    free(ranks);
}

/* Stands for one side's processes in their order. It is 0 if one of them is of another job. */
static uint64_t side_digest(int group_of(MPI_Comm, MPI_Group *), MPI_Comm comm) {
    int size, *ranks = world_ranks(group_of, comm, &size);
    uint64_t digest = 1;
    for (int rank = 0; rank < size; rank++) digest = ranks[rank] == MPI_UNDEFINED ? 0 : derive(digest, ranks[rank]);
    free(ranks);
    return digest;
}

static bool is_inter(MPI_Comm comm) {
    int has_two_sides;
    PMPI_Comm_test_inter(comm, &has_two_sides);
    return has_two_sides;
}

/* It is the same on both sides of an inter-communicator. */
static uint64_t digest(MPI_Comm comm) {
    return side_digest(PMPI_Comm_group, comm) + (is_inter(comm) ? side_digest(PMPI_Comm_remote_group, comm) : 0);
}

static struct membership *new_membership(uint64_t id, int rank, int size, bool has_two_sides) {
    struct membership *member = allocate(1, sizeof *member);
    *member = (struct membership){id, rank, size, has_two_sides, .users = 1};
    return member;
}

static void set_id(MPI_Comm comm, uint64_t id) {
    int rank, size;
    if (!id || comm == MPI_COMM_NULL) return;
    PMPI_Comm_rank(comm, &rank);
    PMPI_Comm_size(comm, &size);
    PMPI_Comm_set_attr(comm, membership_key, new_membership(id, rank, size, is_inter(comm)));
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

/* A leader's part in making an inter-communicator. It gives the id, if each leader can tell that to its side. */
static uint64_t meet_leader(MPI_Comm peer, int remote_leader, int tag, bool can_tell) {
    struct membership *link = membership_of(peer);
    if (!link) return 0;
    int size, *ranks = world_ranks(link->is_inter ? PMPI_Comm_remote_group : PMPI_Comm_group, peer, &size);
    int other = ranks[remote_leader], place = other < job.rank;
    free(ranks);
    uint64_t id = next_tagged_child(link, derive(derive(2, job.rank) + derive(2, other), tag));
    struct membership *pair = new_membership(id, place, 2, false);
    join(pair, place ? (int[]){other, job.rank} : (int[]){job.rank, other});
    uint64_t unable = tell(pair, !can_tell << place);
    drop_membership(pair);
    return unable ? 0 : id;
}

/* The sides of an inter-communicator have no parent in common but their leaders' peer communicator. */
static void adopt_intercommunicator(MPI_Comm local, int leader, MPI_Comm peer, int remote_leader, int tag, MPI_Comm child) {
    int rank;
    struct membership *side = membership_of(local);
    PMPI_Comm_rank(local, &rank);
    uint64_t id = rank == leader ? meet_leader(peer, remote_leader, tag, side) : 0;
    if (!side) return;
    join_communicator(side, local);
    set_id(child, tell(side, id));
}

/* Whose duplicate this thread is asking for. */
static _Thread_local struct membership *original;

/* A duplicate gets its id here, since one that is made without blocking cannot be given an attribute yet. Open MPI also
 * copies attributes in MPI_Comm_create_group, where only some members would count the child. */
static int copy_membership(MPI_Comm comm, int key, void *extra, void *parent, void *child, int *is_copied) {
    (void)comm, (void)key, (void)extra;
    if ((*is_copied = parent == original))
        *(void **)child = new_membership(next_child(original), original->rank, original->size, original->is_inter);
    return MPI_SUCCESS;
}

/* A rank that has left out a call must not keep the others waiting for it. They meet the first marker in that call,
 * and the second when they try to retreat from it.
 *
 * The rank stays until the markers have ended, because Open MPI 4.1's launcher can hang or crash if a job is aborted
 * while a rank waits in the rest of MPI_Finalize. After a failure, the others may never post theirs. Its pauses are
 * short, since it may have buffered messages left to send. */
static void leave_world(void) {
    struct membership *world = membership_of(MPI_COMM_WORLD);
    advance();
    join_communicator(world, MPI_COMM_WORLD);
    world->calls++;
    for (int markers = 0; markers < 2; markers++) post_marker(world, LEAVING, "MPI_Finalize", NOT_TAKEN);
    while (!world->has_failed && advance() && world->users > 1) make_progress(), usleep(100);
    job.fallback = NO_WORLD;
}

static int free_membership(MPI_Comm comm, int key, void *value, void *extra) {
    (void)key, (void)extra;
    struct membership *member = value;
    /* MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF, and comes to this oldest one last. */
    if (comm == MPI_COMM_SELF) leave_world(), PMPI_Comm_free(&job.quiet);
    tdestroy(member->tagged_children, free);
    member->tagged_children = NULL;
    drop_membership(member);
    return MPI_SUCCESS;
}

/* Comes after MPI_Init. */
static void adopt_world(void) {
    if (job.pid) return;
    PMPI_Comm_create_keyval(copy_membership, free_membership, &membership_key, NULL);
    start_job();
    set_id(MPI_COMM_WORLD, derive(job.id, 0));
    set_id(MPI_COMM_SELF, derive(job.id, 1 + job.rank));
}
