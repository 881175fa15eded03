/* Writes a rank's log for `genz mpirun --record`. recording.rs describes its lines. */

#pragma once

#include <inttypes.h>
#include <stdio_ext.h>

#include "collective.h"
#include "interpose.h"

/* One call of a wrapped function. Those that it makes in turn are not the program's, and are left out. */
struct frame {
    const struct function *function;
    bool is_programs, is_recorded;
    /* The operation that it has begun, and waits for unless it gives a request. */
    uint64_t operation;
    MPI_Request *request;
};

/* What a request stands for. A persistent one has the line that each start of it writes. */
struct request_entry {
    MPI_Request request;
    uint64_t operation;
    char verb, details[80];
};

static struct {
    pthread_mutex_t lock;
    FILE *file;
    bool is_in_child;
    _Atomic uint64_t operations;
    atomic_int threads;
    void *requests;
} recorder = {.lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP};

static _Thread_local struct {
    int number, depth;
    /* The thread's CPU time when its last call returned. */
    uint64_t mark_ns;
} thread;

/* A rank that shares its core gets no more of this than it uses. */
static uint64_t cpu_ns(void) { return clock_ns(CLOCK_THREAD_CPUTIME_ID); }

static void forget_log(void) {
    __fpurge(recorder.file);
    recorder.is_in_child = true;
}

static void begin_line(char verb) {
    pthread_mutex_lock(&recorder.lock);
    if (!recorder.file) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%016" PRIx64 ".%d.log", job.folder, job.id, job.rank);
        if (!(recorder.file = fopen(path, "we"))) abort_job("cannot write %s: %s", path, strerror(errno));
        pthread_atfork(NULL, NULL, forget_log);
    }
    if (!thread.number) thread.number = ++recorder.threads;
    fprintf(recorder.file, "%d %c", thread.number, verb);
}

static void end_line(void) {
    if (fputc('\n', recorder.file) == EOF) abort_job("rank %d cannot write its recording: %s", job.rank, strerror(errno));
    pthread_mutex_unlock(&recorder.lock);
}

#define WRITE_LINE(verb, ...) (begin_line(verb), fprintf(recorder.file, __VA_ARGS__), end_line())

static int compare_requests(const void *a, const void *b) { return memcmp(a, b, sizeof(MPI_Request)); }

/* Removes a request's entry and gives it, or gives one with no verb. */
static struct request_entry take_request(MPI_Request request) {
    struct request_entry taken = {0};
    pthread_mutex_lock(&recorder.lock);
    struct request_entry **found = tfind(&request, &recorder.requests, compare_requests), *entry = found ? *found : NULL;
    if (entry) {
        taken = *entry;
        tdelete(entry, &recorder.requests, compare_requests);
        free(entry);
    }
    pthread_mutex_unlock(&recorder.lock);
    return taken;
}

/* An MPI may give one handle to all the sends that it completed at once. Nothing need wait for the earlier ones. */
static void keep_request(struct request_entry entry) {
    struct request_entry *kept = allocate(1, sizeof *kept);
    *kept = entry;
    pthread_mutex_lock(&recorder.lock);
    take_request(entry.request);
    if (!tsearch(kept, &recorder.requests, compare_requests)) abort_job("rank %d is out of memory", job.rank);
    pthread_mutex_unlock(&recorder.lock);
}

/* Only a receive's status says anything. */
static void record_end(uint64_t operation, const MPI_Status *status) {
    if (operation && status) WRITE_LINE('w', " %" PRIu64 " %d %d", operation, status->MPI_SOURCE, status->MPI_TAG);
    else if (operation) WRITE_LINE('w', " %" PRIu64, operation);
}

static struct frame begin_call(const struct function *function) {
    struct frame frame = {.function = function};
    if (thread.depth++ > 0 || recorder.is_in_child) return frame;
    uint64_t computed = cpu_ns() - thread.mark_ns;
    if ((frame.is_programs = membership_of(MPI_COMM_WORLD))) WRITE_LINE('c', " %" PRIu64, computed);
    return frame;
}

static void end_call(struct frame *frame) {
    if (frame->operation && frame->request) keep_request((struct request_entry){*frame->request, frame->operation, .verb = 'k'});
    else record_end(frame->operation, NULL);
    if (frame->is_programs && !frame->is_recorded) WRITE_LINE('u', " %s", frame->function->name + 1);
    if (--thread.depth == 0) thread.mark_ns = cpu_ns();
}

/* The id of a communicator whose calls can be recorded, or else 0. */
static uint64_t listed(struct frame *frame, MPI_Comm comm) {
    struct membership *member = membership_of(comm);
    if (!member || member->is_inter) return 0;
    pthread_mutex_lock(&recorder.lock);
    if (!member->is_listed) {
        begin_line('g');
        fprintf(recorder.file, " %" PRIu64, member->id);
        int size, *ranks = world_ranks(PMPI_Comm_group, comm, &size);
        for (int rank = 0; rank < size; rank++) fprintf(recorder.file, " %d", ranks[rank]);
        free(ranks);
        end_line();
    }
    member->is_listed = frame->is_recorded = true;
    pthread_mutex_unlock(&recorder.lock);
    return member->id;
}

static uint64_t bytes_of(MPI_Count count, MPI_Datatype type) {
    MPI_Count size = 0;
    if (count > 0 && type != MPI_DATATYPE_NULL) PMPI_Type_size_x(type, &size);
    return count * size;
}

/* An uneven collective's line has this rank's own block or, in an all-to-all, each that it sends. */
static void record_collective(struct frame *frame, const struct collective *c) {
    uint64_t id = listed(frame, c->comm);
    if (!id) return;
    const struct side *side = c->is_uneven && (c->kind == SCATTER || c->reduces) ? &c->get : &c->give;
    struct operands is = {.type = U8, .op = SUM};
    if (c->reduces && side->type != MPI_DATATYPE_NULL) is = operands_of(side->type, c->op);
    if (is.type == NO_TYPE || is.op == NO_OP) is = (struct operands){.type = U8, .op = NO_OP};
    frame->operation = ++recorder.operations;
    begin_line('k');
    fprintf(recorder.file, " %" PRIu64 " %s %" PRIu64 " %d %d %d %d%s", frame->operation, frame->function->name + 1, id, c->kind,
            c->root, is.type, is.op, c->is_uneven ? " 0" : "");
    for (int block = side->first; block < side->first + (c->is_uneven ? side->blocks : 1); block++) {
        MPI_Count count = count_of(side, block) * (c->is_uneven ? 1 : side->blocks);
        uint64_t bytes = is.size ? (uint64_t)count * is.size : bytes_of(count, side->types ? side->types[block] : side->type);
        fprintf(recorder.file, " %" PRIu64, bytes);
    }
    end_line();
}

/* A send's verb is 's' and a receive's 'r'. The entry has none if there is nothing to record. */
static struct request_entry message(struct frame *frame, char verb, MPI_Comm comm, int peer, int tag, uint64_t bytes) {
    struct request_entry entry = {0};
    uint64_t id = frame->is_programs ? listed(frame, comm) : 0;
    if (id && peer != MPI_PROC_NULL) entry.verb = verb;
    snprintf(entry.details, sizeof entry.details, "%" PRIu64 " %d %d %" PRIu64, id, peer, tag, bytes);
    return entry;
}

static uint64_t record_start(const struct request_entry *entry) {
    uint64_t operation = entry->verb ? ++recorder.operations : 0;
    if (operation) WRITE_LINE(entry->verb, " %" PRIu64 " %s", operation, entry->details);
    return operation;
}

static void complete_request(MPI_Request request, const MPI_Status *status) {
    struct request_entry entry = take_request(request);
    int is_cancelled = false;
    if (entry.verb == 'r') PMPI_Test_cancelled(status, &is_cancelled);
    record_end(entry.operation, entry.verb == 'r' && !is_cancelled ? status : NULL);
    entry.operation = 0;
    if (entry.details[0]) keep_request(entry);
}
