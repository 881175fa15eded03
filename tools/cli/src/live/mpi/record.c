/* The shim of `genz mpirun --record`: all of shim.c, and the functions that only a recording needs to see. */

#define _GNU_SOURCE
#define BEGIN_CALL __attribute__((cleanup(end_call))) struct frame frame = begin_call(function)
#define RECORD(...) if (frame.is_programs) { __VA_ARGS__; }
#include "record.h"
#include "shim.c"

/* They stop the clock, and have nothing of their own to record. */
#define QUIET(X, parameters, arguments, ...) WRAP(X, parameters, arguments, frame.is_recorded = true; RECORD(__VA_ARGS__); return real arguments)
QUIET(Finalize, (void), (), fflush(recorder.file))
QUIET(Probe, (int peer, int tag, MPI_Comm comm, MPI_Status *status), (peer, tag, comm, status), )
QUIET(Iprobe, (int peer, int tag, MPI_Comm comm, int *flag, MPI_Status *status), (peer, tag, comm, flag, status), )
QUIET(Request_free, (MPI_Request *request), (request), take_request(*request))
QUIET(Mrecv, (void *r, int count, MPI_Datatype type, MPI_Message *held, MPI_Status *status), (r, count, type, held, status), )

#define OUTGOING(x) message(&frame, 's', comm, x##_peer, x##_tag, bytes_of(x##_count, x##_type))
#define INCOMING(x) message(&frame, 'r', comm, x##_peer, x##_tag, 0)
#define ENVELOPE(x) int x##_peer, int x##_tag
#define MESSAGE(x, Count) void *x, Count x##_count, MPI_Datatype x##_type, ENVELOPE(x)
#define MESSAGE_OF(x) x, x##_count, x##_type, x##_peer, x##_tag

/* The status tells a receive's sender and tag, so it is needed even where the program ignores it. */
#define RECEIVES(X, parameters, arguments, sent, has_received)                                                         \
    WRAP(X, parameters, arguments, MPI_Status own; struct request_entry in = INCOMING(r), out = sent;                  \
         if (status == MPI_STATUS_IGNORE) status = &own;                                                               \
         frame.operation = record_start(&out); int error = real arguments;                                             \
         if (error == MPI_SUCCESS && has_received) record_end(record_start(&in), status);                              \
         return error)
#define NOTHING_SENT (struct request_entry){0}

#define POSTS(X, parameters, arguments, description, is_persistent)                                                    \
    WRAP(X, (LIST parameters, MPI_Request *request), (LIST arguments, request), struct request_entry entry = description; \
         if (!is_persistent) entry.operation = record_start(&entry), entry.details[0] = 0;                             \
         int error = real(LIST arguments, request);                                                                    \
         if (error == MPI_SUCCESS && entry.verb) entry.request = *request, keep_request(entry);                        \
         return error)

#define SENDS(X, IX, suffix, Count)                                                                                    \
    WRAP(X##suffix, (const MESSAGE(s, Count), MPI_Comm comm), (MESSAGE_OF(s), comm), struct request_entry entry = OUTGOING(s); \
         frame.operation = record_start(&entry); return real(MESSAGE_OF(s), comm))                                     \
    POSTS(IX##suffix, (const MESSAGE(s, Count), MPI_Comm comm), (MESSAGE_OF(s), comm), OUTGOING(s), false)             \
    POSTS(X##_init##suffix, (const MESSAGE(s, Count), MPI_Comm comm), (MESSAGE_OF(s), comm), OUTGOING(s), true)

#define MESSAGES(suffix, Count)                                                                                        \
    SENDS(Send, Isend, suffix, Count)                                                                                  \
    SENDS(Ssend, Issend, suffix, Count)                                                                                \
    SENDS(Bsend, Ibsend, suffix, Count)                                                                                \
    SENDS(Rsend, Irsend, suffix, Count)                                                                                \
    POSTS(Irecv##suffix, (MESSAGE(r, Count), MPI_Comm comm), (MESSAGE_OF(r), comm), INCOMING(r), false)                \
    POSTS(Recv_init##suffix, (MESSAGE(r, Count), MPI_Comm comm), (MESSAGE_OF(r), comm), INCOMING(r), true)             \
    RECEIVES(Recv##suffix, (MESSAGE(r, Count), MPI_Comm comm, MPI_Status *status), (MESSAGE_OF(r), comm, status),      \
             NOTHING_SENT, true)                                                                                       \
    RECEIVES(Sendrecv##suffix, (const MESSAGE(s, Count), MESSAGE(r, Count), MPI_Comm comm, MPI_Status *status),        \
             (MESSAGE_OF(s), MESSAGE_OF(r), comm, status), OUTGOING(s), true)                                          \
    RECEIVES(Sendrecv_replace##suffix, (MESSAGE(s, Count), ENVELOPE(r), MPI_Comm comm, MPI_Status *status),            \
             (MESSAGE_OF(s), r_peer, r_tag, comm, status), OUTGOING(s), true)

MESSAGES(, int)
#if MPI_VERSION >= 4
MESSAGES(_c, MPI_Count)
#endif
/* A message is received when it is matched. */
RECEIVES(Mprobe, (ENVELOPE(r), MPI_Comm comm, MPI_Message *held, MPI_Status *status), (r_peer, r_tag, comm, held, status),
         NOTHING_SENT, true)
RECEIVES(Improbe, (ENVELOPE(r), MPI_Comm comm, int *flag, MPI_Message *held, MPI_Status *status),
         (r_peer, r_tag, comm, flag, held, status), NOTHING_SENT, *flag)

static void start_persistent(int count, const MPI_Request *requests) {
    for (int at = 0; at < count; at++) {
        struct request_entry entry = take_request(requests[at]);
        if ((entry.operation = record_start(&entry))) keep_request(entry);
    }
}

QUIET(Start, (MPI_Request *request), (request), start_persistent(1, request))
QUIET(Startall, (int count, MPI_Request requests[]), (count, requests), start_persistent(count, requests))

static void complete_request(MPI_Request request, const MPI_Status *status) {
    struct request_entry entry = take_request(request);
    int is_cancelled = false;
    if (entry.verb == 'r') PMPI_Test_cancelled(status, &is_cancelled);
    record_end(entry.operation, entry.verb == 'r' && !is_cancelled ? status : NULL);
    entry.operation = 0;
    if (entry.details[0]) keep_request(entry);
}

/* Of `count` requests, `done` have completed, and number `at` of those is at `index`. The call overwrites their handles. */
#define COMPLETES(X, parameters, arguments, count, done, index)                                                        \
    WRAP(X, parameters, arguments, frame.is_recorded = true;                                                           \
         if (!frame.is_programs || count <= 0) return real arguments;                                                  \
         MPI_Request *before = memcpy(allocate(count, sizeof *before), requests, count * sizeof *before);              \
         MPI_Status *own = statuses == MPI_STATUSES_IGNORE ? statuses = allocate(count, sizeof *own) : NULL;           \
         int error = real arguments;                                                                                   \
         for (int at = 0; error == MPI_SUCCESS && at < (done); at++) complete_request(before[index], statuses + at);   \
         free(before), free(own); return error)
#define REQUESTS int count, MPI_Request requests[]

COMPLETES(Wait, (MPI_Request *requests, MPI_Status *statuses), (requests, statuses), 1, 1, 0)
COMPLETES(Test, (MPI_Request *requests, int *flag, MPI_Status *statuses), (requests, flag, statuses), 1, !!*flag, 0)
COMPLETES(Waitall, (REQUESTS, MPI_Status *statuses), (count, requests, statuses), count, count, at)
COMPLETES(Testall, (REQUESTS, int *flag, MPI_Status *statuses), (count, requests, flag, statuses), count, *flag ? count : 0, at)
COMPLETES(Waitany, (REQUESTS, int *which, MPI_Status *statuses), (count, requests, which, statuses), count,
          *which != MPI_UNDEFINED, *which)
COMPLETES(Testany, (REQUESTS, int *which, int *flag, MPI_Status *statuses), (count, requests, which, flag, statuses), count,
          *flag && *which != MPI_UNDEFINED, *which)
COMPLETES(Waitsome, (REQUESTS, int *ended, int which[], MPI_Status *statuses), (count, requests, ended, which, statuses), count,
          *ended == MPI_UNDEFINED ? 0 : *ended, which[at])
COMPLETES(Testsome, (REQUESTS, int *ended, int which[], MPI_Status *statuses), (count, requests, ended, which, statuses), count,
          *ended == MPI_UNDEFINED ? 0 : *ended, which[at])

/* These communicate in ways that a trace has no place for, so they are only named. Their arguments are all integers or
 * pointers, each of which Linux's calling conventions pass as one word, so one list of words suits them all. */
#define WORDS(type) type a, type b, type c, type d, type e, type f, type g, type h, type i, type j, type k, type l, type m, type n
#define NAMED(X)                                                                                                       \
    int named_##X(WORDS(long)) __asm__("PMPI_" #X);                                                                    \
    int entry_##X(WORDS(long)) __asm__("MPI_" #X) __attribute__((alias("PMPI_" #X)));                                  \
    int named_##X(WORDS(long)) {                                                                                       \
        static struct function about = {.name = "PMPI_" #X}, *function = &about;                                       \
        if (!about.real) about.real = dlsym(RTLD_NEXT, about.name);                                                    \
        BEGIN_CALL;                                                                                                    \
        return ((__typeof__(&named_##X))about.real)(WORDS());                                                          \
    }

NAMED(Put) NAMED(Get) NAMED(Accumulate) NAMED(Get_accumulate) NAMED(Fetch_and_op) NAMED(Compare_and_swap)
NAMED(Rput) NAMED(Rget) NAMED(Raccumulate) NAMED(Rget_accumulate)
NAMED(Win_fence) NAMED(Win_start) NAMED(Win_complete) NAMED(Win_wait) NAMED(Win_lock) NAMED(Win_unlock) NAMED(Win_flush)
NAMED(Neighbor_allgather) NAMED(Neighbor_allgatherv) NAMED(Neighbor_alltoall) NAMED(Neighbor_alltoallv) NAMED(Neighbor_alltoallw)
NAMED(Ineighbor_allgather) NAMED(Ineighbor_allgatherv) NAMED(Ineighbor_alltoall) NAMED(Ineighbor_alltoallv)
NAMED(Ineighbor_alltoallw)
NAMED(File_read_all) NAMED(File_read_at_all) NAMED(File_write_all) NAMED(File_write_at_all)
#if MPI_VERSION >= 4
NAMED(Isendrecv) NAMED(Isendrecv_replace) NAMED(Psend_init) NAMED(Precv_init)
NAMED(Barrier_init) NAMED(Bcast_init) NAMED(Reduce_init) NAMED(Allreduce_init) NAMED(Reduce_scatter_init)
NAMED(Reduce_scatter_block_init) NAMED(Gather_init) NAMED(Gatherv_init) NAMED(Scatter_init) NAMED(Scatterv_init)
NAMED(Allgather_init) NAMED(Allgatherv_init) NAMED(Alltoall_init) NAMED(Alltoallv_init) NAMED(Alltoallw_init)
NAMED(Gatherv_c) NAMED(Scatterv_c) NAMED(Allgatherv_c) NAMED(Alltoallv_c) NAMED(Alltoallw_c) NAMED(Reduce_scatter_c)
NAMED(Ibcast_c) NAMED(Ireduce_c) NAMED(Iallreduce_c) NAMED(Igather_c) NAMED(Iscatter_c) NAMED(Iallgather_c) NAMED(Ialltoall_c)
NAMED(Scan_c) NAMED(Exscan_c) NAMED(Put_c) NAMED(Get_c) NAMED(Accumulate_c)
#endif
