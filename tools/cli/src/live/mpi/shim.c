/* The MPI functions that the shim takes over, to run collectives on the fabric of `genz mpirun`.
 *
 * The shim sends nothing through MPI, where it could pair with a call of the program's.
 */

#define _GNU_SOURCE
#include "collective.h"
#include "interpose.h"

/* Leaves the counts where `genz mpirun` adds them up. A forked child has a copy of them, and keeps quiet. */
__attribute__((destructor)) static void write_counts(void) {
    if (!job.folder || job.pid != getpid()) return;
    char path[4096];
    snprintf(path, sizeof path, "%s/%d-%d.calls", job.folder, job.rank, (int)job.pid);
    FILE *file = fopen(path, "a");
    if (!file) return;
    for (struct function *function = functions; function; function = function->next)
        for (int route = 0; route < ROUTES; route++)
            if (function->calls[route])
                fprintf(file, "%s\t%s\t%llu\n", function->name + 1, REASONS[route], atomic_load(&function->calls[route]));
    fclose(file);
}

/* Functions that make and free communicators. */
#define THEN(X, parameters, arguments, after)                                                                          \
    WRAP(X, parameters, arguments, int error = real arguments; if (error == MPI_SUCCESS) after; return error)
#define MAKES(X, parameters, arguments) THEN(X, parameters, arguments, adopt(comm, *child))
#define DUPLICATES(X, parameters, arguments)                                                                           \
    WRAP(X, parameters, arguments, struct membership *outer = original; original = membership_of(comm);                \
         int error = real arguments; original = outer; return error)

THEN(Init, (int *argc, char ***argv), (argc, argv), adopt_world())
THEN(Init_thread, (int *argc, char ***argv, int wanted, int *given), (argc, argv, wanted, given), adopt_world())
DUPLICATES(Comm_dup, (MPI_Comm comm, MPI_Comm *child), (comm, child))
DUPLICATES(Comm_dup_with_info, (MPI_Comm comm, MPI_Info info, MPI_Comm *child), (comm, info, child))
DUPLICATES(Comm_idup, (MPI_Comm comm, MPI_Comm *child, MPI_Request *request), (comm, child, request))
MAKES(Comm_split, (MPI_Comm comm, int color, int key, MPI_Comm *child), (comm, color, key, child))
MAKES(Comm_split_type, (MPI_Comm comm, int type, int key, MPI_Info info, MPI_Comm *child), (comm, type, key, info, child))
MAKES(Comm_create, (MPI_Comm comm, MPI_Group group, MPI_Comm *child), (comm, group, child))
MAKES(Intercomm_merge, (MPI_Comm comm, int high, MPI_Comm *child), (comm, high, child))
MAKES(Cart_create, (MPI_Comm comm, int n, const int sizes[], const int periods[], int reorder, MPI_Comm *child),
      (comm, n, sizes, periods, reorder, child))
MAKES(Cart_sub, (MPI_Comm comm, const int kept[], MPI_Comm *child), (comm, kept, child))
MAKES(Graph_create, (MPI_Comm comm, int n, const int index[], const int edges[], int reorder, MPI_Comm *child),
      (comm, n, index, edges, reorder, child))
MAKES(Dist_graph_create, (MPI_Comm comm, int n, const int from[], const int degrees[], const int to[], const int weights[],
                          MPI_Info info, int reorder, MPI_Comm *child),
      (comm, n, from, degrees, to, weights, info, reorder, child))
MAKES(Dist_graph_create_adjacent, (MPI_Comm comm, int ins, const int from[], const int in_weights[], int outs, const int to[],
                                   const int out_weights[], MPI_Info info, int reorder, MPI_Comm *child),
      (comm, ins, from, in_weights, outs, to, out_weights, info, reorder, child))
THEN(Comm_create_group, (MPI_Comm comm, MPI_Group group, int tag, MPI_Comm *child), (comm, group, tag, child),
     adopt_tagged(comm, tag, *child))
THEN(Intercomm_create, (MPI_Comm comm, int leader, MPI_Comm peer, int remote_leader, int tag, MPI_Comm *child),
     (comm, leader, peer, remote_leader, tag, child), adopt_intercommunicator(comm, leader, peer, remote_leader, tag, *child))
WRAP(Comm_free, (MPI_Comm *comm), (comm), RECORD(frame.is_recorded = true); return free_communicator(real, comm))
WRAP(Comm_disconnect, (MPI_Comm *comm), (comm), return free_communicator(real, comm))
#if MPI_VERSION >= 4
DUPLICATES(Comm_idup_with_info, (MPI_Comm comm, MPI_Info info, MPI_Comm *child, MPI_Request *request),
           (comm, info, child, request))
THEN(Comm_create_from_group, (MPI_Group group, const char *tag, MPI_Info info, MPI_Errhandler handler, MPI_Comm *child),
     (group, tag, info, handler, child), adopt_tagged(MPI_COMM_WORLD, derive_from_text(1, tag), *child))
#endif

/* A collective that may run on the fabric. Each form is counted under its own name. */
#define OFFLOADS(X, parameters, arguments, given_request, description)                                                 \
    WRAP(X, parameters, arguments, struct collective c = description; int error;                                       \
         RECORD(frame.request = given_request; record_collective(&frame, &c));                                         \
         enum route route = offload(&c, function->name + 1, given_request, &error); function->calls[route]++;          \
         return route == FABRIC ? error : route == INVALID ? after_invalid(&c, function->name + 1, real arguments) : real arguments)
#define COUNTS(X) WRAP_BLINDLY(X, function->calls[NOT_TAKEN]++)
#if MPI_VERSION >= 4
#define PERSISTENT(X, suffix) COUNTS(X##_init##suffix)
#else
#define PERSISTENT(X, suffix)
#endif

/* A row of the table gives a collective's blocking, non-blocking and persistent forms. */
#define TAKEN(X, IX, suffix, parameters, arguments, description)                                                       \
    OFFLOADS(X##suffix, parameters, arguments, NULL, description)                                                      \
    OFFLOADS(IX##suffix, (LIST parameters, MPI_Request *request), (LIST arguments, request), request, description)     \
    PERSISTENT(X, suffix)
#define LEFT(X, IX, suffix) COUNTS(X##suffix) COUNTS(IX##suffix) PERSISTENT(X, suffix)

/* The forms of a side: as parameters, as arguments, and as a `struct side`. */
#define EVEN(x, Count) void *x, Count x##_count, MPI_Datatype x##_type
#define EVEN_OF(x) x, x##_count, x##_type
#define EVEN_SIDE(x) (struct side){x, x##_type, .count = x##_count}
#define UNEVEN(x, Count, Offset) void *x, const Count x##_counts[], const Offset x##_offsets[], MPI_Datatype x##_type
#define UNEVEN_OF(x) x, x##_counts, x##_offsets, x##_type
#define UNEVEN_SIDE(x) SIDE_OF(x, x##_type, x##_counts, x##_offsets, NULL)
#define TYPED(x, Count, Offset) void *x, const Count x##_counts[], const Offset x##_offsets[], const MPI_Datatype x##_types[]
#define TYPED_OF(x) x, x##_counts, x##_offsets, x##_types
#define TYPED_SIDE(x) SIDE_OF(x, MPI_DATATYPE_NULL, x##_counts, x##_offsets, x##_types)
#define SIDE_OF(buffer, type, counts, offsets, types)                                                                  \
    (struct side){buffer, type, .is_uneven = true, counts, offsets, sizeof *counts > sizeof(int), types}
#define OPERANDS(Count) const void *s, void *r, Count count, MPI_Datatype type, MPI_Op op
#define SHAPE (struct side){NULL, type, .count = count}

#define COLLECTIVES(suffix, Count, Offset)                                                                             \
    TAKEN(Bcast, Ibcast, suffix, (EVEN(r, Count), int root, MPI_Comm comm),                                            \
          (EVEN_OF(r), root, comm), broadcast(EVEN_SIDE(r), root, comm))                                               \
    TAKEN(Scatter, Iscatter, suffix, (const EVEN(s, Count), EVEN(r, Count), int root, MPI_Comm comm),                  \
          (EVEN_OF(s), EVEN_OF(r), root, comm), scatter(EVEN_SIDE(s), EVEN_SIDE(r), root, comm))                       \
    TAKEN(Scatterv, Iscatterv, suffix, (const UNEVEN(s, Count, Offset), EVEN(r, Count), int root, MPI_Comm comm),      \
          (UNEVEN_OF(s), EVEN_OF(r), root, comm), scatter(UNEVEN_SIDE(s), EVEN_SIDE(r), root, comm))                   \
    TAKEN(Gather, Igather, suffix, (const EVEN(s, Count), EVEN(r, Count), int root, MPI_Comm comm),                    \
          (EVEN_OF(s), EVEN_OF(r), root, comm), gather(GATHER, EVEN_SIDE(s), EVEN_SIDE(r), root, comm))                \
    TAKEN(Gatherv, Igatherv, suffix, (const EVEN(s, Count), UNEVEN(r, Count, Offset), int root, MPI_Comm comm),        \
          (EVEN_OF(s), UNEVEN_OF(r), root, comm), gather(GATHER, EVEN_SIDE(s), UNEVEN_SIDE(r), root, comm))            \
    TAKEN(Allgather, Iallgather, suffix, (const EVEN(s, Count), EVEN(r, Count), MPI_Comm comm),                        \
          (EVEN_OF(s), EVEN_OF(r), comm), gather(ALL_GATHER, EVEN_SIDE(s), EVEN_SIDE(r), 0, comm))                     \
    TAKEN(Allgatherv, Iallgatherv, suffix, (const EVEN(s, Count), UNEVEN(r, Count, Offset), MPI_Comm comm),            \
          (EVEN_OF(s), UNEVEN_OF(r), comm), gather(ALL_GATHER, EVEN_SIDE(s), UNEVEN_SIDE(r), 0, comm))                 \
    TAKEN(Alltoall, Ialltoall, suffix, (const EVEN(s, Count), EVEN(r, Count), MPI_Comm comm),                          \
          (EVEN_OF(s), EVEN_OF(r), comm), all_to_all(EVEN_SIDE(s), EVEN_SIDE(r), comm))                                \
    TAKEN(Alltoallv, Ialltoallv, suffix, (const UNEVEN(s, Count, Offset), UNEVEN(r, Count, Offset), MPI_Comm comm),    \
          (UNEVEN_OF(s), UNEVEN_OF(r), comm), all_to_all(UNEVEN_SIDE(s), UNEVEN_SIDE(r), comm))                        \
    /* This one is described only for a recording. */                                                                  \
    TAKEN(Alltoallw, Ialltoallw, suffix, (const TYPED(s, Count, Offset), TYPED(r, Count, Offset), MPI_Comm comm),      \
          (TYPED_OF(s), TYPED_OF(r), comm), all_to_all(TYPED_SIDE(s), TYPED_SIDE(r), comm))                            \
    TAKEN(Reduce, Ireduce, suffix, (OPERANDS(Count), int root, MPI_Comm comm),                                         \
          (s, r, count, type, op, root, comm), reduction(REDUCE, s, r, SHAPE, op, root, comm))                         \
    TAKEN(Allreduce, Iallreduce, suffix, (OPERANDS(Count), MPI_Comm comm),                                             \
          (s, r, count, type, op, comm), reduction(ALL_REDUCE, s, r, SHAPE, op, 0, comm))                              \
    TAKEN(Reduce_scatter_block, Ireduce_scatter_block, suffix, (OPERANDS(Count), MPI_Comm comm),                       \
          (s, r, count, type, op, comm), reduction(REDUCE_SCATTER, s, r, SHAPE, op, 0, comm))                          \
    TAKEN(Reduce_scatter, Ireduce_scatter, suffix,                                                                     \
          (const void *s, void *r, const Count counts[], MPI_Datatype type, MPI_Op op, MPI_Comm comm),                 \
          (s, r, counts, type, op, comm), reduction(REDUCE_SCATTER, s, r, SIDE_OF(NULL, type, counts, NULL, NULL), op, 0, comm)) \
    LEFT(Scan, Iscan, suffix)                                                                                          \
    LEFT(Exscan, Iexscan, suffix)                                                                                      \
    LEFT(Neighbor_allgather, Ineighbor_allgather, suffix)                                                              \
    LEFT(Neighbor_allgatherv, Ineighbor_allgatherv, suffix)                                                            \
    LEFT(Neighbor_alltoall, Ineighbor_alltoall, suffix)                                                                \
    LEFT(Neighbor_alltoallv, Ineighbor_alltoallv, suffix)                                                              \
    LEFT(Neighbor_alltoallw, Ineighbor_alltoallw, suffix)

TAKEN(Barrier, Ibarrier, , (MPI_Comm comm), (comm), collective(comm, BARRIER, 0))
COLLECTIVES(, int, int)
#if MPI_VERSION >= 4
COLLECTIVES(_c, MPI_Count, MPI_Aint)
#endif

/* The real MPI learns that a request of the fabric's is complete only when the shim tells it. So a test first takes in
 * the endpoint's replies, and while any are awaited a wait is a series of tests. Of `count` requests, `done` have
 * completed, and number `at` of those is at `index`. */
#define COMPLETES(X, parameters, arguments, count, done, index, ...)                                                   \
    WRAP(X, parameters, arguments, BEFORE_COMPLETION(count); int error = MPI_SUCCESS; __VA_ARGS__;                     \
         AFTER_COMPLETION(done, index); return error)
#define TESTS(X, parameters, arguments, ...)                                                                           \
    COMPLETES(X, parameters, arguments, __VA_ARGS__, if (advance()) sched_yield(); error = real arguments)
#define WAITS(X, parameters, arguments, test, ...)                                                                     \
    COMPLETES(X, parameters, arguments, __VA_ARGS__, int flag = false;                                                 \
              while (error == MPI_SUCCESS && !flag && background_tasks > 0) error = test;                              \
              if (error == MPI_SUCCESS && !flag) error = real arguments)
#define REQUESTS int count, MPI_Request requests[]

static int test_some(REQUESTS, int *ended, int which[], MPI_Status *statuses, int *flag) {
    int error = PMPI_Testsome(count, requests, ended, which, statuses);
    *flag = error == MPI_SUCCESS && *ended != 0;
    return error;
}

WRAP(Request_get_status, (MPI_Request request, int *flag, MPI_Status *status), (request, flag, status),
     RECORD(frame.is_recorded = true); if (advance()) sched_yield(); return real(request, flag, status))
#if MPI_VERSION * 10 + MPI_SUBVERSION >= 41
WRAP_BLINDLY(Request_get_status_all, advance()) WRAP_BLINDLY(Request_get_status_any, advance())
WRAP_BLINDLY(Request_get_status_some, advance())
#endif
TESTS(Test, (MPI_Request *requests, int *flag, MPI_Status *statuses), (requests, flag, statuses), 1, !!*flag, 0)
TESTS(Testall, (REQUESTS, int *flag, MPI_Status *statuses), (count, requests, flag, statuses), count, *flag ? count : 0, at)
TESTS(Testany, (REQUESTS, int *which, int *flag, MPI_Status *statuses), (count, requests, which, flag, statuses), count,
      *flag && *which != MPI_UNDEFINED, *which)
TESTS(Testsome, (REQUESTS, int *ended, int which[], MPI_Status *statuses), (count, requests, ended, which, statuses), count,
      *ended == MPI_UNDEFINED ? 0 : *ended, which[at])
WAITS(Wait, (MPI_Request *requests, MPI_Status *statuses), (requests, statuses), PMPI_Test(requests, &flag, statuses), 1, 1, 0)
WAITS(Waitall, (REQUESTS, MPI_Status *statuses), (count, requests, statuses), PMPI_Testall(count, requests, &flag, statuses),
      count, count, at)
WAITS(Waitany, (REQUESTS, int *which, MPI_Status *statuses), (count, requests, which, statuses),
      PMPI_Testany(count, requests, which, &flag, statuses), count, *which != MPI_UNDEFINED, *which)
WAITS(Waitsome, (REQUESTS, int *ended, int which[], MPI_Status *statuses), (count, requests, ended, which, statuses),
      test_some(count, requests, ended, which, statuses, &flag), count, *ended == MPI_UNDEFINED ? 0 : *ended, which[at])
