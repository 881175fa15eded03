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
    snprintf(path, sizeof path, "%s/%d.calls", job.folder, (int)job.pid);
    FILE *file = fopen(path, "a");
    if (!file) return;
    for (struct function *function = functions; function; function = function->next)
        for (int route = 0; route < ROUTES; route++)
            if (function->calls[route])
                fprintf(file, "%s\t%s\t%llu\n", function->name + 1, REASONS[route], atomic_load(&function->calls[route]));
    fclose(file);
}

/* Functions that make communicators. */
#define AROUND(X, parameters, arguments, before, after)                                                                \
    WRAP(X, parameters, arguments, before; int error = real arguments; if (error == MPI_SUCCESS) after; return error)
#define MAKES(X, parameters, arguments) AROUND(X, parameters, arguments, , adopt(comm, *child))
#define DUPLICATES(X, parameters, arguments)                                                                           \
    WRAP(X, parameters, arguments, struct membership *outer = original; original = membership_of(comm);                \
         int error = real arguments; original = outer; return error)

AROUND(Init, (int *argc, char ***argv), (argc, argv), enrol(), adopt_world())
AROUND(Init_thread, (int *argc, char ***argv, int wanted, int *given), (argc, argv, wanted, given), enrol(), adopt_world())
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
AROUND(Comm_create_group, (MPI_Comm comm, MPI_Group group, int tag, MPI_Comm *child), (comm, group, tag, child), ,
       adopt_tagged(comm, tag, *child))
AROUND(Intercomm_create, (MPI_Comm comm, int leader, MPI_Comm peer, int remote_leader, int tag, MPI_Comm *child),
       (comm, leader, peer, remote_leader, tag, child),
       struct comm_entry *announcement = announce_intercommunicator(comm, leader, peer, remote_leader, tag),
       adopt_intercommunicator(comm, announcement, *child))
#if MPI_VERSION >= 4
DUPLICATES(Comm_idup_with_info, (MPI_Comm comm, MPI_Info info, MPI_Comm *child, MPI_Request *request),
           (comm, info, child, request))
AROUND(Comm_create_from_group, (MPI_Group group, const char *tag, MPI_Info info, MPI_Errhandler handler, MPI_Comm *child),
       (group, tag, info, handler, child), , adopt_tagged(MPI_COMM_WORLD, derive_from_text(1, tag), *child))
#endif

/* Collectives that run on the fabric. A large-count form is counted under its own name. */
#define OFFLOAD(X, parameters, arguments, description)                                                                 \
    WRAP(X, parameters, arguments, RECORD(record_even(&frame, description)); int error;                                \
         enum route route = offload(description, function->name + 1, &error);                                          \
         function->calls[route]++; return route == FABRIC ? error : real arguments)

#define SIDES(Count) const void *s, Count s_count, MPI_Datatype s_type, void *r, Count r_count, MPI_Datatype r_type
#define SIDE(x) (struct side){.buffer = x, .count = x##_count, .type = x##_type}
#define OPERANDS(Count) const void *s, void *r, Count count, MPI_Datatype type, MPI_Op op

#define COLLECTIVES(suffix, Count)                                                                                     \
    OFFLOAD(Bcast##suffix, (void *r, Count count, MPI_Datatype type, int root, MPI_Comm comm),                         \
            (r, count, type, root, comm), broadcast(r, count, type, root, comm))                                       \
    OFFLOAD(Scatter##suffix, (SIDES(Count), int root, MPI_Comm comm),                                                  \
            (s, s_count, s_type, r, r_count, r_type, root, comm), scatter(SIDE(s), SIDE(r), root, comm))               \
    OFFLOAD(Gather##suffix, (SIDES(Count), int root, MPI_Comm comm),                                                   \
            (s, s_count, s_type, r, r_count, r_type, root, comm), gather(SIDE(s), SIDE(r), root, comm))                \
    OFFLOAD(Allgather##suffix, (SIDES(Count), MPI_Comm comm),                                                          \
            (s, s_count, s_type, r, r_count, r_type, comm), all_gather(SIDE(s), SIDE(r), comm))                        \
    OFFLOAD(Alltoall##suffix, (SIDES(Count), MPI_Comm comm),                                                           \
            (s, s_count, s_type, r, r_count, r_type, comm), all_to_all(SIDE(s), SIDE(r), comm))                        \
    OFFLOAD(Reduce##suffix, (OPERANDS(Count), int root, MPI_Comm comm),                                                \
            (s, r, count, type, op, root, comm), reduction(comm, REDUCE, root, s, r, count, type, op))                 \
    OFFLOAD(Allreduce##suffix, (OPERANDS(Count), MPI_Comm comm),                                                       \
            (s, r, count, type, op, comm), reduction(comm, ALL_REDUCE, 0, s, r, count, type, op))                      \
    OFFLOAD(Reduce_scatter_block##suffix, (OPERANDS(Count), MPI_Comm comm),                                            \
            (s, r, count, type, op, comm), reduction(comm, REDUCE_SCATTER, 0, s, r, count, type, op))

OFFLOAD(Barrier, (MPI_Comm comm), (comm), collective(comm, BARRIER, 0))
COLLECTIVES(, int)
#if MPI_VERSION >= 4
COLLECTIVES(_c, MPI_Count)
#endif

/* The other collectives are only counted. The statement after their arguments is for a recording. */
#define PASS(X, parameters, arguments, ...)                                                                            \
    WRAP(X, parameters, arguments, RECORD(__VA_ARGS__); function->calls[NOT_TAKEN]++; return real arguments)
#define LIST(...) __VA_ARGS__
#define STARTS(X, parameters, arguments, ...)                                                                          \
    PASS(X, (LIST parameters, MPI_Request *request), (LIST arguments, request), frame.request = request; __VA_ARGS__)
#define STARTS_EVEN(X, parameters, arguments, description) STARTS(X, parameters, arguments, record_even(&frame, description))
#define BOTH(X, IX, ...) PASS(X, __VA_ARGS__) STARTS(IX, __VA_ARGS__)

#define BLOCK(x) int x##_count, MPI_Datatype x##_type
#define BLOCKS(x) const int x##_counts[], const int x##_offsets[], MPI_Datatype x##_type
#define TYPED_BLOCKS(x) const int x##_counts[], const int x##_offsets[], const MPI_Datatype x##_types[]

STARTS_EVEN(Ibarrier, (MPI_Comm comm), (comm), collective(comm, BARRIER, 0))
STARTS_EVEN(Ibcast, (void *r, BLOCK(r), int root, MPI_Comm comm), (r, r_count, r_type, root, comm),
            broadcast(r, r_count, r_type, root, comm))
STARTS_EVEN(Iscatter, (SIDES(int), int root, MPI_Comm comm), (s, s_count, s_type, r, r_count, r_type, root, comm),
            scatter(SIDE(s), SIDE(r), root, comm))
STARTS_EVEN(Igather, (SIDES(int), int root, MPI_Comm comm), (s, s_count, s_type, r, r_count, r_type, root, comm),
            gather(SIDE(s), SIDE(r), root, comm))
STARTS_EVEN(Iallgather, (SIDES(int), MPI_Comm comm), (s, s_count, s_type, r, r_count, r_type, comm),
            all_gather(SIDE(s), SIDE(r), comm))
STARTS_EVEN(Ialltoall, (SIDES(int), MPI_Comm comm), (s, s_count, s_type, r, r_count, r_type, comm),
            all_to_all(SIDE(s), SIDE(r), comm))
STARTS_EVEN(Ireduce, (OPERANDS(int), int root, MPI_Comm comm), (s, r, count, type, op, root, comm),
            reduction(comm, REDUCE, root, s, r, count, type, op))
STARTS_EVEN(Iallreduce, (OPERANDS(int), MPI_Comm comm), (s, r, count, type, op, comm),
            reduction(comm, ALL_REDUCE, 0, s, r, count, type, op))
STARTS_EVEN(Ireduce_scatter_block, (OPERANDS(int), MPI_Comm comm), (s, r, count, type, op, comm),
            reduction(comm, REDUCE_SCATTER, 0, s, r, count, type, op))
BOTH(Gatherv, Igatherv, (const void *s, BLOCK(s), void *r, BLOCKS(r), int root, MPI_Comm comm),
     (s, s_count, s_type, r, r_counts, r_offsets, r_type, root, comm),
     record_uneven(&frame, collective(comm, GATHER, root), s == MPI_IN_PLACE ? r_counts + root : &s_count,
                   s == MPI_IN_PLACE ? r_type : s_type, NULL))
BOTH(Scatterv, Iscatterv, (const void *s, BLOCKS(s), void *r, BLOCK(r), int root, MPI_Comm comm),
     (s, s_counts, s_offsets, s_type, r, r_count, r_type, root, comm),
     record_uneven(&frame, collective(comm, SCATTER, root), r == MPI_IN_PLACE ? s_counts + root : &r_count,
                   r == MPI_IN_PLACE ? s_type : r_type, NULL))
BOTH(Allgatherv, Iallgatherv, (const void *s, BLOCK(s), void *r, BLOCKS(r), MPI_Comm comm),
     (s, s_count, s_type, r, r_counts, r_offsets, r_type, comm), struct collective c = collective(comm, ALL_GATHER, 0);
     record_uneven(&frame, c, r_counts + c.rank, r_type, NULL))
BOTH(Reduce_scatter, Ireduce_scatter, (const void *s, void *r, const int counts[], MPI_Datatype type, MPI_Op op, MPI_Comm comm),
     (s, r, counts, type, op, comm), struct collective c = reduction(comm, REDUCE_SCATTER, 0, s, r, 0, type, op);
     record_uneven(&frame, c, counts + c.rank, type, NULL))
BOTH(Alltoallv, Ialltoallv, (const void *s, BLOCKS(s), void *r, BLOCKS(r), MPI_Comm comm),
     (s, s_counts, s_offsets, s_type, r, r_counts, r_offsets, r_type, comm),
     record_uneven(&frame, collective(comm, ALL_TO_ALL, 0), s == MPI_IN_PLACE ? r_counts : s_counts,
                   s == MPI_IN_PLACE ? r_type : s_type, NULL))
BOTH(Alltoallw, Ialltoallw, (const void *s, TYPED_BLOCKS(s), void *r, TYPED_BLOCKS(r), MPI_Comm comm),
     (s, s_counts, s_offsets, s_types, r, r_counts, r_offsets, r_types, comm),
     record_uneven(&frame, collective(comm, ALL_TO_ALL, 0), s == MPI_IN_PLACE ? r_counts : s_counts, MPI_DATATYPE_NULL,
                   s == MPI_IN_PLACE ? r_types : s_types))
BOTH(Scan, Iscan, (OPERANDS(int), MPI_Comm comm), (s, r, count, type, op, comm), )
BOTH(Exscan, Iexscan, (OPERANDS(int), MPI_Comm comm), (s, r, count, type, op, comm), )
