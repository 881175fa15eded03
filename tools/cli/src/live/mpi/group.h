/* A communicator's group on the fabric, and how its members keep to one path through each call.
 *
 * Every call that might be offloaded is one collective of the group. A rank that declines it posts a marker in its
 * place: a reduction that no call of MPI's gives rise to. So the fabric's own check of parameters finds ranks that
 * choose differently, on whatever machines they are, and no call is ever paired with another.
 */

#pragma once

#include <sched.h>

#include "job.h"

/* A wake-up costs more than a collective of up to BRIEF_BYTES, so its reply is awaited by giving way. */
enum { BRIEF_BYTES = 8192, LOOKS = 16 };

/* This rank's part in a communicator. Only one thread at a time may make a collective call on one, so it needs no lock. */
struct membership {
    /* The same at all members, and the key of the group. */
    uint64_t id;
    int rank, size;
    bool is_inter;
    uint64_t calls;
    /* How many communicators were made from this one: by all its members, and by some of them under a tag. */
    uint64_t children;
    void *tagged_children;
    /* 0 until it is first needed. */
    uint64_t group;
    /* After a failure the members may be in different calls, so the later ones fail too. */
    atomic_bool has_failed;
    /* The communicator, and the background operations that may outlive it. */
    atomic_int users;
    /* Whether a recording has listed its ranks. */
    bool is_listed;
};

/* What a marker says, which is also its count of elements. The last two have a kind of collective added to them. */
enum marker { DECLINED = 1, LEAVING, TELLING, BY_MESSAGES, RETREATING = BY_MESSAGES + KINDS };

/* An operation on the fabric, as a part of one of MPI's calls. */
struct task {
    struct operation operation;
    struct call call;
    struct membership *member;
    /* The call's number on its communicator, and its function. */
    uint64_t number;
    const char *name;
    /* What is left to do when a background task has ended. */
    void (*finish)(struct task *);
    /* Of a marker that declines. */
    enum route route;
};

static atomic_int background_tasks;

/* Nothing waits for the group to be made: the endpoint holds the calls that name it until then. */
static void join(struct membership *member, const int *ranks) {
    static _Atomic uint64_t joins;
    uint64_t token = ++joins % BY_TOKEN;
    send_join(token, member->id, job.timeout_ns, member->size, ranks);
    member->group = BY_TOKEN + token;
}

static void drop_membership(struct membership *member) {
    if (--member->users > 0) return;
    if (member->group) send_release(member->group);
    free(member);
}

static void free_task(struct task *task) {
    if (unclaim(&task->operation)) free(task);
}

/* Comes before the first of its calls is sent. */
static void begin_task(struct task *task, struct membership *member, int calls, void finish(struct task *)) {
    task->call.operation = &task->operation;
    task->member = member, task->number = member->calls, task->finish = finish;
    task->operation.unanswered = calls;
    if (!(task->operation.is_background = finish)) return;
    member->users++;
    background_tasks++;
}

static size_t marker_bytes(enum marker marker) { return 2 * aligned(16 * marker); }

/* It takes the start of the task's memory. */
static void send_marker(struct task *task, enum marker marker, uint64_t flags) {
    struct post post = {CALL_POST, token_of(&task->call), task->member->group, task->operation.offset, 16 * marker, 16 * marker,
                        flags, ALL_REDUCE, U128, XOR, .count = marker};
    send_record(&post, sizeof post);
}

static struct task *new_marker(enum marker marker, uint64_t word) {
    struct task *task = allocate(1, sizeof *task);
    if (!claim(&task->operation, marker_bytes(marker))) abort_job("rank %d has too many collectives open", job.rank);
    memcpy(endpoint.memory + task->operation.offset, &word, sizeof word);
    return task;
}

/* Another rank may be unable to enter the collective until this one has done its part of some earlier message.
 * A probe that finds nothing drives MPI's progress, though in MPICH not one on MPI_COMM_SELF. */
static void make_progress(void) {
    int found;
    PMPI_Iprobe(job.rank, 32767, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

/* For as long as the fabric may need to move the operation's bytes, the rank leaves it the processor. After that some
 * rank is late, perhaps for want of this one, which then polls as MPI itself would. */
static enum outcome await(struct task *task) {
    const struct operation *operation = &task->operation;
    bool is_brief = operation->len <= BRIEF_BYTES;
    uint64_t dozes_until = is_brief ? 0 : now_ns() + 1000000 + operation->len * task->member->size;
    for (unsigned looks = 0; !has_ended(operation); looks++) {
        if (dozes_until && now_ns() >= dozes_until) dozes_until = 0;
        if (dozes_until) doze();
        else sched_yield();
        while (!has_ended(operation) && read_reply()) {}
        if (!has_ended(operation) && (!is_brief || looks >= LOOKS)) make_progress();
    }
    return operation->outcome;
}

/* Posts a marker and waits for it. Its result begins with the exclusive or of the members' words. */
static struct task *exchange_marker(struct membership *member, enum marker marker, uint64_t word) {
    struct task *task = new_marker(marker, word);
    begin_task(task, member, 1, NULL);
    send_marker(task, marker, IS_UNCOUNTED);
    await(task);
    return task;
}

/* Gives every member the exclusive or of their words. */
static uint64_t tell(struct membership *member, uint64_t word) {
    struct task *task = exchange_marker(member, TELLING, word);
    if (task->operation.outcome != DONE) abort_job("rank %d cannot make a communicator: %s", job.rank, task->operation.error);
    memcpy(&word, endpoint.memory + task->operation.offset + marker_bytes(TELLING) / 2, sizeof word);
    free_task(task);
    return word;
}

__attribute__((noreturn)) static void abort_for_paths(const struct task *task) {
    abort_job("ranks took different paths in collective %llu of a communicator: rank %d sent its %s to the %s%s, and %s. "
              "A rank that has finalized, or sent its call to the real MPI, shows as an all-reduce",
              (unsigned long long)task->number, job.rank, task->name, task->route == FABRIC ? "fabric" : "real MPI for ",
              REASONS[task->route], task->operation.error);
}

static void finish_marker(struct task *task) {
    if (task->operation.outcome == MISMATCH) abort_for_paths(task);
}

static void finish_leaving(struct task *task) {
    if (task->operation.outcome != MISMATCH) return;
    abort_job("ranks took different paths in collective %llu of a communicator: rank %d has reached %s without making that call",
              (unsigned long long)task->number, job.rank, task->name);
}

/* For a call that has gone to the real MPI without waiting to hear that the others do. */
static void post_marker(struct membership *member, enum marker marker, const char *name, enum route route) {
    struct task *task = new_marker(marker, 0);
    task->name = name, task->route = route;
    begin_task(task, member, 1, marker == LEAVING ? finish_leaving : finish_marker);
    send_marker(task, marker, IS_UNCOUNTED);
}

/* Finishes the background tasks that have ended, and says whether any are left. */
static bool advance(void) {
    if (background_tasks == 0) return false;
    while (read_reply()) {}
    for (struct task *task; (task = (struct task *)take_ended()); background_tasks--) {
        struct membership *member = task->member;
        task->finish(task);
        free_task(task);
        drop_membership(member);
    }
    return background_tasks > 0;
}
