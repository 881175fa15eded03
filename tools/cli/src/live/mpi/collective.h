/* Runs a call of an MPI collective on the fabric, blocking or not. */

#pragma once

#include "arguments.h"

/* Elements that lie together in the program's buffer, and where their bytes are in shared memory. */
struct run {
    struct call call;
    char *address;
    size_t count, offset, bytes;
    /* Where they go to or come from, as a message. */
    int peer;
};

/* A call whose input is in shared memory. The program's own arrays are not needed again. */
struct transfer {
    struct task task;
    bool is_by_messages, discards;
    /* How the result is stored. */
    struct operands is;
    MPI_Datatype type;
    /* For a call that does not block: its request, and where that keeps its error. */
    MPI_Request request;
    int *error;
    /* Those of the result follow those of the input. */
    int given, runs;
    struct run run[];
};

static int runs_in(const struct side *side) { return side->offsets ? side->blocks : side->blocks > 0; }

/* A message takes a multiple of 64 bytes. */
static size_t room_for(const struct collective *c, const struct side *side) {
    return aligned(side->bytes) + (goes_by_messages(c) ? 64 * runs_in(side) : 0);
}

static void lay_out(const struct collective *c, const struct side *side, struct run *run, size_t offset) {
    for (int block = side->first; block < side->first + runs_in(side); block++, run++) {
        size_t bytes = side->offsets ? count_of(side, block) * side->is.size : side->bytes;
        *run = (struct run){.address = block_at(side, block), .count = bytes ? bytes / side->is.size : 0, .offset = offset,
                            .bytes = bytes, .peer = side->offsets ? block : c->root};
        offset += goes_by_messages(c) ? aligned(bytes) : bytes;
    }
}

/* Copies the input to shared memory, or else changes the route. */
static struct transfer *prepare(const struct collective *c, enum route *route) {
    int given = runs_in(&c->give), runs = given + runs_in(&c->get);
    struct transfer *t = allocate(1, sizeof *t + runs * sizeof *t->run);
    *t = (struct transfer){.is_by_messages = goes_by_messages(c), c->discards, c->get.is, c->get.type, .given = given, runs};
    size_t input_at = t->is_by_messages ? marker_bytes(BY_MESSAGES + c->kind) : 0, output_at = input_at + room_for(c, &c->give);
    if (!claim(&t->task.operation, output_at + room_for(c, &c->get))) {
        free(t);
        *route = NO_ROOM;
        return NULL;
    }
    lay_out(c, &c->give, t->run, t->task.operation.offset + input_at);
    lay_out(c, &c->get, t->run + given, t->task.operation.offset + output_at);
    for (struct run *run = t->run; run < t->run + given; run++)
        if (load(&c->give.is, run->address, run->count, c->give.type, endpoint.memory + run->offset) != MPI_SUCCESS)
            abort_job("rank %d cannot pack the buffer of a collective", job.rank);
    return t;
}

static void send_post(const struct collective *c, struct task *task) {
    const struct side *side = c->give.blocks && c->kind != ALL_GATHER ? &c->give : &c->get;
    struct post post = {
        CALL_POST, token_of(&task->call), c->member->group, task->operation.offset, c->give.bytes, c->get.bytes,
        .flags = c->is_uneven ? HAS_COUNTS : 0,
        .kind = c->kind,
        .type = c->reduces ? side->is.type : U8,
        .op = c->reduces ? side->is.op : SUM,
        .root = c->root,
        .count = side->count * side->is.parts,
        .algorithm = job.algorithms[c->kind] - '0',
    };
    if (!c->is_uneven) return send_record(&post, sizeof post);
    size_t len = sizeof post + (1 + c->size) * sizeof(uint64_t);
    uint64_t *record = memcpy(allocate(1, len), &post, sizeof post), *list = record + sizeof post / sizeof *record;
    list[0] = c->size;
    for (int rank = 0; rank < c->size; rank++) list[1 + rank] = count_of(side, rank) * side->is.parts;
    send_record(record, len);
    free(record);
}

static int messages_in(const struct transfer *t) {
    int messages = 0;
    for (int at = 0; t->is_by_messages && at < t->runs; at++) messages += t->run[at].bytes > 0;
    return messages;
}

/* The receives go first, so that no message need wait for its place. As in MPI, an empty block is no message. */
static void send_messages(struct transfer *t) {
    for (int at = t->runs; at-- > 0;) {
        struct run *run = &t->run[at];
        bool sends = at < t->given;
        struct message message = {sends ? CALL_SEND : CALL_RECEIVE, token_of(&run->call), t->task.member->group, run->offset,
                                  sends ? run->bytes : 0, sends ? 0 : run->bytes, run->peer, (uint32_t)t->task.number};
        run->call.operation = &t->task.operation;
        if (run->bytes > 0) send_record(&message, sizeof message);
    }
}

/* Sends the call's one collective. For messages that is a marker, which also gives them a timeout. */
static void send_collective(const struct collective *c, struct transfer *t) {
    if (t->is_by_messages) send_marker(&t->task, BY_MESSAGES + c->kind, 0);
    else send_post(c, &t->task);
}

static int report_failure(struct membership *member, const char *name, const char *why) {
    fprintf(stderr, "genz: %s failed at rank %d: %s\n", name, job.rank, why);
    member->has_failed = true;
    return MPI_ERR_OTHER;
}

/* Gives the program the result of a transfer that has ended. */
static int deliver(const struct transfer *t) {
    int error = MPI_SUCCESS;
    if (t->task.operation.outcome != DONE) return report_failure(t->task.member, t->task.name, t->task.operation.error);
    for (const struct run *run = t->run + t->given; run < t->run + t->runs && !t->discards && error == MPI_SUCCESS; run++) {
        size_t count = t->is_by_messages && run->call.received < run->bytes ? run->call.received / t->is.size : run->count;
        error = run->call.received > run->bytes ? MPI_ERR_TRUNCATE : store(&t->is, endpoint.memory + run->offset, count, t->type, run->address);
    }
    return error;
}

/* Members that disagree all make the call again in the real MPI, once they know that none has gone on without it. */
static void retreat(const struct collective *c, struct task *first) {
    struct task *second = exchange_marker(c->member, RETREATING + c->kind, 0);
    if (second->operation.outcome != DONE) abort_for_paths(first);
    free_task(second);
}

static enum route run_blocking(const struct collective *c, struct transfer *t, int *error) {
    begin_task(&t->task, c->member, 1, NULL);
    send_collective(c, t);
    enum outcome outcome = await(&t->task);
    if (outcome == DONE && t->is_by_messages) {
        begin_task(&t->task, c->member, messages_in(t), NULL);
        send_messages(t);
        await(&t->task);
    }
    if (outcome == MISMATCH) retreat(c, &t->task);
    else *error = deliver(t);
    free_task(&t->task);
    return outcome == MISMATCH ? DISAGREEMENT : FABRIC;
}

/* Gives the route, which is to the fabric only if the attempt to decline has failed there. */
static enum route decline(const struct collective *c, const char *name, enum route route, int *error) {
    struct task *task = exchange_marker(c->member, DECLINED, 0);
    task->name = name, task->route = route;
    if (task->operation.outcome == MISMATCH) retreat(c, task);
    else if (task->operation.outcome != DONE) *error = report_failure(c->member, name, task->operation.error), route = FABRIC;
    free_task(task);
    return route;
}

static int query_request(void *error, MPI_Status *status) {
    status->MPI_SOURCE = MPI_ANY_SOURCE, status->MPI_TAG = MPI_ANY_TAG;
    PMPI_Status_set_elements(status, MPI_BYTE, 0);
    PMPI_Status_set_cancelled(status, false);
    return *(int *)error;
}

static int free_request(void *error) { return free(error), MPI_SUCCESS; }

/* A collective cannot be cancelled. */
static int cancel_request(void *error, int is_complete) { return (void)error, (void)is_complete, MPI_ERR_REQUEST; }

/* It is too late to retreat, since later calls may have gone to the real MPI. */
static void finish_transfer(struct task *task) {
    struct transfer *t = (struct transfer *)task;
    if (task->operation.outcome == MISMATCH) abort_for_paths(task);
    *t->error = deliver(t);
    if (t->is.form == PACKED) PMPI_Type_free(&t->type);
    PMPI_Grequest_complete(t->request);
}

/* The endpoint does all the rest, whatever the program does meanwhile. The request is one of MPI's generalized ones,
 * so it mixes with any others. */
static void start(const struct collective *c, struct transfer *t, MPI_Request *request) {
    /* The program may free its type at once. */
    if (t->is.form == PACKED) PMPI_Type_contiguous(1, c->get.type, &t->type), PMPI_Type_commit(&t->type);
    t->error = allocate(1, sizeof *t->error);
    PMPI_Grequest_start(query_request, free_request, cancel_request, t->error, request);
    t->request = *request;
    /* Another thread may finish the task as soon as its last call is answered, so the collective is sent last. */
    begin_task(&t->task, c->member, 1 + messages_in(t), finish_transfer);
    if (t->is_by_messages) send_messages(t);
    send_collective(c, t);
}

/* Runs the collective, or with a request starts it, and sets `error`, unless the route that it gives is to the real MPI. */
static enum route offload(struct collective *c, const char *name, MPI_Request *request, int *error) {
    struct membership *member = c->member;
    if (!member) return c->comm == MPI_COMM_NULL ? INVALID : job.fallback;
    if (member->is_inter) return INTERCOMMUNICATOR;
    if (c->get.types) return NOT_TAKEN;
#if OMPI_MAJOR_VERSION >= 5
    /* Its Fortran bindings take the request for one of its own kind, and write into it. */
    if (request && c->is_uneven) return OWN_REQUEST;
#endif
    enum route route = choose(c);
    if (route == INVALID) return route;
    member->calls++;
    advance();
    join_communicator(member, c->comm);
    *error = MPI_SUCCESS;
    struct transfer *t = route == FABRIC && !member->has_failed ? prepare(c, &route) : NULL;
    if (t) t->task.name = name;
    if (t && request) start(c, t, request);
    else if (t) route = run_blocking(c, t, error);
    else if (member->has_failed) route = FABRIC, *error = report_failure(member, name, "an earlier collective on this communicator failed");
    else if (request) post_marker(member, DECLINED, name, route);
    else route = decline(c, name, route, error);
    if (*error != MPI_SUCCESS) PMPI_Comm_call_errhandler(c->comm, *error);
    return route;
}

/* A call that the real MPI rejects is no call, and a rank may make it alone. One that it has taken after all counts. */
static int after_invalid(const struct collective *c, const char *name, int error) {
    if (error != MPI_SUCCESS || !c->member) return error;
    c->member->calls++;
    join_communicator(c->member, c->comm);
    post_marker(c->member, DECLINED, name, INVALID);
    return error;
}
