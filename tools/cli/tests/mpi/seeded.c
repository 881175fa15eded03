/* A seeded mix of collectives, forms, bindings, datatypes, communicators and ways to wait. It writes a digest of each
 * result to this rank's file, to compare with a run off the fabric. It is linked with bindings.f90. */
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "check.h"

void start_sum_by_header(int *values, int *count, MPI_Fint *comm, MPI_Fint *request);
void start_sum_by_f08(int *values, int *count, MPI_Fint *comm, MPI_Fint *request);
void gather_by_module(int *given, int *count, int *got, int *counts, int *offsets, int *root, MPI_Fint *comm);
void wait_by_f08(MPI_Fint *request);

enum { STEPS = 400, RANKS = 4, OPEN = 5, COMMS = 4, LONG = 20000, INTS = 2 * RANKS * (LONG + 3) };
enum what { BARRIER, BCAST, SCATTER, SCATTERV, GATHER, GATHERV, ALLGATHER, ALLGATHERV, ALLTOALL, ALLTOALLV, REDUCE, ALLREDUCE,
            REDUCE_SCATTER_BLOCK, REDUCE_SCATTER, FORTRAN_SUM, FORTRAN_GATHER, WHATS };

/* One stream is the same at all ranks, and the other is this rank's own. */
static unsigned long shared, own;
static int draw(unsigned long *stream, int below) { return (*stream = *stream * 6364136223846793005u + 1) / 4294967296 % below; }

/* Each rank's count and place, in both forms. */
struct blocks {
    int counts[RANKS], offsets[RANKS];
    MPI_Count counts_c[RANKS];
    MPI_Aint offsets_c[RANKS];
};

static struct call {
    int step, what, given[INTS], got[INTS], defined;
    struct blocks out, in;
} calls[OPEN];
/* Each call's request, and after those a message of the real MPI's for each. */
static MPI_Request requests[2 * OPEN];

/* They lie in reverse order, with gaps. */
static void set_blocks(struct blocks *blocks, int size, const int *counts, int stride) {
    for (int rank = size, offset = 1; rank-- > 0; offset += counts[rank * stride] + 2) {
        blocks->counts_c[rank] = blocks->counts[rank] = counts[rank * stride];
        blocks->offsets_c[rank] = blocks->offsets[rank] = offset;
    }
}

/* An int, or one with a gap after it. */
static MPI_Datatype some_type(void) {
    MPI_Datatype type;
    MPI_Type_create_resized(MPI_INT, 0, (1 + draw(&own, 2)) * sizeof(int), &type);
    MPI_Type_commit(&type);
    return type;
}

#define V(blocks, c) call->blocks.counts##c, call->blocks.offsets##c
#define FORMS(X, IX, ...) (request ? MPI_##IX(__VA_ARGS__, comm, request) : MPI_##X(__VA_ARGS__, comm))
#define CASES(c)                                                                                                       \
    switch (call->what) {                                                                                              \
    case BCAST: FORMS(Bcast##c, Ibcast##c, got, count, type, root); break;                                             \
    case SCATTER: FORMS(Scatter##c, Iscatter##c, given, count, type, kept, count, MPI_INT, root); break;               \
    case SCATTERV: FORMS(Scatterv##c, Iscatterv##c, given, V(in, c), type, kept, counts[me], MPI_INT, root); break;    \
    case GATHER: FORMS(Gather##c, Igather##c, at_root, count, MPI_INT, got, count, type, root); break;                 \
    case GATHERV: FORMS(Gatherv##c, Igatherv##c, at_root, counts[me], MPI_INT, got, V(in, c), type, root); break;      \
    case ALLGATHER: FORMS(Allgather##c, Iallgather##c, at_all, count, MPI_INT, got, count, type); break;               \
    case ALLGATHERV: FORMS(Allgatherv##c, Iallgatherv##c, at_all, counts[me], MPI_INT, got, V(in, c), type); break;    \
    case ALLTOALL: FORMS(Alltoall##c, Ialltoall##c, at_all, count, MPI_INT, got, count, type); break;                  \
    case ALLTOALLV: FORMS(Alltoallv##c, Ialltoallv##c, at_all, V(out, c), MPI_INT, got, V(in, c), type); break;        \
    case REDUCE: FORMS(Reduce##c, Ireduce##c, root ? given : at_root, got, count, MPI_INT, op, root); break;           \
    case ALLREDUCE: FORMS(Allreduce##c, Iallreduce##c, at_all, got, count, MPI_INT, op); break;                        \
    case REDUCE_SCATTER_BLOCK: FORMS(Reduce_scatter_block##c, Ireduce_scatter_block##c, at_all, got, count, MPI_INT, op); break; \
    case REDUCE_SCATTER: FORMS(Reduce_scatter##c, Ireduce_scatter##c, at_all, got, call->in.counts##c, MPI_INT, op); break; \
    }

static void make_call(struct call *call, MPI_Comm comm, MPI_Request *slot) {
    int me = rank_in(comm), size = size_of(comm), root = draw(&shared, 12) % size, counts[RANKS * RANKS];
    int most = (int[]){2, 9, 9, 300, LONG}[draw(&shared, 5)], count = draw(&shared, most), *given = call->given, *got = call->got;
    bool is_in_place = draw(&shared, 3) == 0, blocks = draw(&shared, 2);
    MPI_Op op = (MPI_Op[]){MPI_SUM, MPI_MAX, MPI_BXOR}[draw(&shared, 3)];
    /* MPICH 4.0 fails at a long all-gather that has an empty block. */
    for (int at = 0; at < RANKS * RANKS; at++) counts[at] = most == LONG || draw(&shared, 4) ? 1 + draw(&shared, most) : 0;
    /* In place, two ranks exchange as much each way. */
    for (int at = 0; is_in_place && at < RANKS * RANKS; at++) counts[at] = counts[at % RANKS * RANKS + at / RANKS];
    for (int at = 0; at < INTS; at++) given[at] = got[at] = (at * 31 + call->step) % 1009 * (rank_in(MPI_COMM_WORLD) + 1);
    call->what = draw(&shared, WHATS);
    set_blocks(&call->out, size, counts + me * RANKS, 1);
    set_blocks(&call->in, size, counts + (call->what == ALLTOALLV ? me : 0), call->what == ALLTOALLV ? RANKS : 1);
    call->defined = call->what == REDUCE_SCATTER_BLOCK ? count : call->what == REDUCE_SCATTER ? counts[me] : INTS;

    void *at_all = is_in_place ? MPI_IN_PLACE : given, *at_root = me == root ? at_all : given;
    void *kept = is_in_place && me == root ? MPI_IN_PLACE : got;
    MPI_Datatype derived = some_type(), type = draw(&own, 2) ? derived : MPI_INT;
#ifdef MPICH
    /* MPICH 4.0 misplaces the blocks if there is only one, or if their type has gaps. */
    if (call->what == ALLGATHERV) type = MPI_INT, call->what = size > 1 ? ALLGATHERV : ALLGATHER;
#endif
    __attribute__((unused)) bool is_large = draw(&own, 2);
    MPI_Request *request = blocks ? NULL : slot;
    MPI_Fint handle = MPI_Comm_c2f(comm), started;
    if (call->what == BARRIER) {
        request ? MPI_Ibarrier(comm, request) : MPI_Barrier(comm);
    } else if (call->what == FORTRAN_SUM) {
        (draw(&own, 2) ? start_sum_by_header : start_sum_by_f08)(got, &count, &handle, &started);
        if (blocks) wait_by_f08(&started);
        else *slot = MPI_Request_f2c(started);
    } else if (call->what == FORTRAN_GATHER) {
        gather_by_module(given, &counts[me], got, call->in.counts, call->in.offsets, &root, &handle);
#if MPI_VERSION >= 4
    } else if (is_large) {
        CASES(_c)
#endif
    } else {
        CASES()
    }
    MPI_Type_free(&derived);
}

static void wait_for_all(void) {
    int which[2 * OPEN], flag = false, ended = 0;
    switch (draw(&own, 9)) {
    case 0: MPI_Waitall(2 * OPEN, requests, MPI_STATUSES_IGNORE); break;
    case 1: while (!flag) MPI_Testall(2 * OPEN, requests, &flag, MPI_STATUSES_IGNORE); break;
    case 2: do MPI_Waitany(2 * OPEN, requests, which, MPI_STATUS_IGNORE); while (*which != MPI_UNDEFINED); break;
    case 3: do MPI_Testany(2 * OPEN, requests, which, &flag, MPI_STATUS_IGNORE); while (!flag || *which != MPI_UNDEFINED); break;
    case 4: while (ended != MPI_UNDEFINED) MPI_Waitsome(2 * OPEN, requests, &ended, which, MPI_STATUSES_IGNORE); break;
    case 5: while (ended != MPI_UNDEFINED) MPI_Testsome(2 * OPEN, requests, &ended, which, MPI_STATUSES_IGNORE); break;
    case 6: while (!flag) MPI_Request_get_status(requests[0], &flag, MPI_STATUS_IGNORE); break;
    case 7: while (!flag) MPI_Test(&requests[0], &flag, MPI_STATUS_IGNORE); break;
    }
    for (int at = 2 * OPEN; at-- > 0;) MPI_Wait(&requests[at], MPI_STATUS_IGNORE);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int rank = rank_in(MPI_COMM_WORLD), passed[OPEN];
    expect(size_of(MPI_COMM_WORLD), RANKS, "the number of ranks");
    shared = atoi(argv[1]), own = shared + 1 + rank;
    char name[32];
    snprintf(name, sizeof name, "rank-%d", rank);
    FILE *results = fopen(name, "w");
    MPI_Comm comms[COMMS] = {MPI_COMM_WORLD, MPI_COMM_SELF};
    for (int step = 0; step < STEPS;) {
        MPI_Comm_dup(MPI_COMM_WORLD, &comms[2]);
        MPI_Comm_split(MPI_COMM_WORLD, rank == draw(&shared, RANKS), draw(&own, RANKS), &comms[3]);
        for (int at = 0; at < OPEN; at++, step++) {
            calls[at].step = step, requests[at] = MPI_REQUEST_NULL;
            MPI_Irecv(&passed[at], 1, MPI_INT, (rank + 1) % RANKS, at, MPI_COMM_WORLD, &requests[OPEN + at]);
            make_call(&calls[at], comms[draw(&shared, COMMS)], &requests[at]);
            MPI_Send(&step, 1, MPI_INT, (rank + RANKS - 1) % RANKS, at, MPI_COMM_WORLD);
        }
        wait_for_all();
        for (struct call *call = calls; call < calls + OPEN; call++) {
            unsigned long digest = passed[call - calls];
            for (int at = 0; at < call->defined; at++) digest = digest * 1000003 + call->got[at];
            fprintf(results, "step %d, call %d: %lx\n", call->step, call->what, digest);
        }
        MPI_Comm_free(&comms[2]), MPI_Comm_free(&comms[3]);
    }
    fclose(results);
    return MPI_Finalize();
}
