/* The shim of `genz mpirun --record`: all of shim.c, and the functions that only a recording needs to see. */

#define _GNU_SOURCE
#define BEGIN_CALL __attribute__((cleanup(end_call))) struct frame frame = begin_call(function)
#define RECORD(...) if (frame.is_programs) { __VA_ARGS__; }
/* A call that completes requests overwrites their handles, and a receive's status is needed even if it is ignored. */
#define BEFORE_COMPLETION(count)                                                                                       \
    int watched = frame.is_programs && count > 0 ? count : 0;                                                          \
    MPI_Request *before = watched ? memcpy(allocate(watched, sizeof *before), requests, watched * sizeof *before) : NULL; \
    MPI_Status *own = watched && statuses == MPI_STATUSES_IGNORE ? statuses = allocate(watched, sizeof *own) : NULL;   \
    frame.is_recorded = true
#define AFTER_COMPLETION(done, index)                                                                                  \
    for (int at = 0; watched && error == MPI_SUCCESS && at < (done); at++) complete_request(before[index], statuses + at); \
    free(before), free(own)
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

/* These communicate in ways that a trace has no place for, so they are only named. */
#define NAMED(X) WRAP_BLINDLY(X, )

NAMED(Put) NAMED(Get) NAMED(Accumulate) NAMED(Get_accumulate) NAMED(Fetch_and_op) NAMED(Compare_and_swap)
NAMED(Rput) NAMED(Rget) NAMED(Raccumulate) NAMED(Rget_accumulate)
NAMED(Win_fence) NAMED(Win_start) NAMED(Win_complete) NAMED(Win_wait) NAMED(Win_lock) NAMED(Win_unlock) NAMED(Win_flush)
NAMED(File_read_all) NAMED(File_read_at_all) NAMED(File_write_all) NAMED(File_write_at_all)
#if MPI_VERSION >= 4
NAMED(Isendrecv) NAMED(Isendrecv_replace) NAMED(Psend_init) NAMED(Precv_init)
NAMED(Put_c) NAMED(Get_c) NAMED(Accumulate_c)
#endif
