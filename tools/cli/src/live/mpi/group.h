/* A communicator's group on the fabric. Each has its own attachment, so threads that use different ones share nothing. */

#pragma once

#include "communicator.h"

/* Another rank may be unable to enter the collective until this one has done its part of some earlier message.
 * A probe that finds nothing drives MPI's progress, though in MPICH not one on MPI_COMM_SELF. Probes are few at
 * first, since they take the processor from a fabric that is only busy. */
static void make_progress(unsigned times) {
    int found;
    for (unsigned probes = times < 48 ? 1u << times / 8 : 64; probes > 0; probes--)
        PMPI_Iprobe(job.rank, 32767, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

/* A member that cannot join, or whose call has failed, says so in the registry and does not come. */
static bool keep_waiting(void *context, unsigned times) {
    struct comm_entry *entry = context;
    make_progress(times);
    return entry->route == FABRIC && !entry->has_failed;
}

/* Sends the communicator's calls to the real MPI, and says why once in a process. */
static void give_up(struct membership *member, enum route route) {
    static atomic_flag has_spoken = ATOMIC_FLAG_INIT;
    if (atomic_compare_exchange_strong(&member->entry->route, &(int){FABRIC}, route) && !atomic_flag_test_and_set(&has_spoken))
        fprintf(stderr, "genz: rank %d uses the real MPI for a communicator: %s\n", job.rank, member->at->error);
}

/* The words of a Join that come before its ranks. */
enum { HEAD = 5 };

static bool ask_to_join(struct membership *member, MPI_Comm comm) {
    uint64_t *record = allocate(HEAD + member->size, sizeof *record);
    memcpy(record, (uint64_t[HEAD]){CALL_JOIN, 0, member->id, job.timeout_ns, member->size}, HEAD * sizeof *record);
    for (int rank = 0; rank < member->size; rank++) record[HEAD + rank] = world_rank(PMPI_Comm_group, comm, rank);
    bool has_joined = call(member->at, record, (HEAD + member->size) * sizeof *record, REPLY_JOINED);
    member->group = member->at->reply[2];
    free(record);
    return has_joined;
}

/* Makes the group, or else changes the entry's route. That is done only where no member can have got the group, so
 * all come to the same route. Gives false if it did neither, as when a member does not come in time. */
static bool join(struct membership *member, MPI_Comm comm) {
    struct attachment *at = member->at = allocate(1, sizeof *at);
    at->socket = -1, at->idle = keep_waiting, at->context = member->entry;
    if (member->size > MAX_RECORD_WORDS - HEAD) member->entry->route = NO_GROUP;
    else if (!attach(at, job.folder, job.rank)) give_up(member, NO_ENDPOINT);
    else if (ask_to_join(member, comm)) return true;
    else if (at->reply[0] == REPLY_FAILED && at->reply[2] != FAILED_TIMEOUT) give_up(member, NO_GROUP);
    detach(at);
    return member->entry->route != FABRIC;
}

/* Under a host algorithm a member can finish before another has begun. Otherwise this has nothing to wait for. */
static bool await_members(struct membership *member) {
    if (have_all_entered(member)) return true;
    uint64_t since = now_ns();
    for (unsigned times = 0; !have_all_entered(member); times++) {
        if (member->entry->has_failed || now_ns() - since > job.timeout_ns) {
            snprintf(member->at->error, sizeof member->at->error, "not all ranks entered it in time");
            return false;
        }
        times < 256 ? sched_yield() : usleep(200);
        make_progress(times / 8);
    }
    return true;
}
