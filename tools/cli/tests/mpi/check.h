/* What the test programs share. */
#include <mpi.h>
#include <stdio.h>

static inline void expect(long got, long wanted, const char *what) {
    if (got == wanted) return;
    fprintf(stderr, "wrong result: %s gave %ld, not %ld\n", what, got, wanted);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static inline int rank_in(MPI_Comm comm) {
    int rank;
    MPI_Comm_rank(comm, &rank);
    return rank;
}

static inline int size_of(MPI_Comm comm) {
    int size;
    MPI_Comm_size(comm, &size);
    return size;
}

/* All members give `value`, so a member of any other communicator spoils the sum. */
static inline void check_sum(MPI_Comm comm, long value, const char *what) {
    long sum = -1;
    MPI_Allreduce(&value, &sum, 1, MPI_LONG, MPI_SUM, comm);
    expect(sum, value * size_of(comm), what);
}
