/* Runs each collective, and writes a digest of each result to this rank's file, to compare with a run off the fabric. */
#include <complex.h>
#include <mpi.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { COUNT = 70, BYTES = 1 << 15 };
static _Alignas(16) unsigned char input[BYTES], out[BYTES];
static int rank, size;
static FILE *results;

static void require(bool holds, const char *what, int line) {
    if (holds) return;
    fprintf(stderr, "rank %d, line %d: %s differs\n", rank, line, what);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void record(const char *what, size_t len) {
    unsigned long digest = 0;
    for (size_t i = 0; i < len; i++) digest = digest * 1000003 + out[i];
    fprintf(results, "%s: %lx\n", what, digest);
}

/* A call starts with the input in `out` too, for the operations that are in place. */
#define RUN(call) memcpy(out, input, BYTES), call;
#define RECORD(call) RUN(call) record(#call, BYTES);

/* Small whole numbers, whose sums and products are exact in any order. */
#define FILL(T) for (int i = 0; i < COUNT * size; i++) ((T *)input)[i] = (T)((i * 7 + rank * (i % 5)) % 4 - ((T)-1 < 0))
#define NUMBERS(T, type, ops)                                                          \
    FILL(T);                                                                           \
    for (int op = 0; op < ops; op++) {                                                 \
        RUN(MPI_Allreduce(input, out, COUNT, type, OPS[op], comm))                     \
        for (int i = 0; i < COUNT; i++) fprintf(results, #type " %d: %Lg\n", op, ((T *)out)[i] + 0.0L); \
    }
#define PAIRS(T, Index, type)                                                          \
    for (int op = 0; op < 2; op++) {                                                   \
        struct { T value; Index index; } in[COUNT], a[COUNT];                          \
        for (int i = 0; i < COUNT; i++) in[i].value = (T)((i + rank * (i % 3)) % 3 - 1) * (i % 2 - rank % 2), in[i].index = (i * rank) % 7 - 3; \
        MPI_Allreduce(in, a, COUNT, type, op ? MPI_MINLOC : MPI_MAXLOC, comm);         \
        for (int i = 0; i < COUNT; i++) fprintf(results, #type " %d: %g at %d\n", op, (double)a[i].value + 0.0, (int)a[i].index); \
    }

static void add(void *in, void *inout, int *count, MPI_Datatype *type) {
    (void)type;
    for (int i = 0; i < *count; i++) ((int *)inout)[i] += ((int *)in)[i];
}

static void operators(MPI_Comm comm) {
    const MPI_Op OPS[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BAND, MPI_BOR, MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR};
    NUMBERS(char, MPI_CHAR, 4)
    NUMBERS(signed char, MPI_SIGNED_CHAR, 10)
    NUMBERS(unsigned short, MPI_UNSIGNED_SHORT, 10)
    NUMBERS(int, MPI_INT, 10)
    NUMBERS(long, MPI_LONG, 10)
    NUMBERS(float, MPI_FLOAT, 4)
    NUMBERS(double, MPI_DOUBLE, 4)
    NUMBERS(long double, MPI_LONG_DOUBLE, 4)
    PAIRS(float, int, MPI_FLOAT_INT)
    PAIRS(double, int, MPI_DOUBLE_INT)
    PAIRS(short, int, MPI_SHORT_INT)
    PAIRS(int, int, MPI_2INT)
    PAIRS(long, int, MPI_LONG_INT)
    PAIRS(long double, int, MPI_LONG_DOUBLE_INT)
    PAIRS(int, int, MPI_2INTEGER)
    PAIRS(float, float, MPI_2REAL)
    PAIRS(double, double, MPI_2DOUBLE_PRECISION)
    for (int i = 0; i < COUNT; i++) ((int *)input)[i] = (i >> rank) % 2;
    RECORD(MPI_Allreduce(input, out, COUNT, MPI_LOGICAL, MPI_LXOR, comm))
    long double complex wide = rank + 0.5L + 3 * I;
    MPI_Allreduce(MPI_IN_PLACE, &wide, 1, MPI_C_LONG_DOUBLE_COMPLEX, MPI_SUM, comm);
    fprintf(results, "%Lg%+Lgi\n", creall(wide), cimagl(wide));
    for (int i = 0; i < COUNT; i++) ((double complex *)input)[i] = rank + 1 + (i + 1) * I;
    RECORD(MPI_Allreduce(input, out, COUNT, MPI_C_DOUBLE_COMPLEX, MPI_SUM, comm))
    RECORD(MPI_Allreduce(input, out, 1, MPI_C_DOUBLE_COMPLEX, MPI_PROD, comm))
    MPI_Op own;
    MPI_Op_create(add, true, &own);
    FILL(int);
    RECORD(MPI_Allreduce(input, out, COUNT, MPI_INT, own, comm))
    RECORD(MPI_Scan(input, out, COUNT, MPI_INT, MPI_SUM, comm))
}

static void collectives(MPI_Comm comm) {
    int me, members;
    MPI_Comm_rank(comm, &me);
    MPI_Comm_size(comm, &members);
    int root = members - 1;
    for (int i = 0; i < BYTES / 4; i++) ((int *)input)[i] = i * 31 + rank;
    /* Odd ranks describe the same COUNT ints as one element with gaps. */
    MPI_Datatype spaced;
    MPI_Type_vector(COUNT, 1, 2, MPI_INT, &spaced);
    MPI_Type_commit(&spaced);
    MPI_Datatype type = me % 2 ? spaced : MPI_INT;
    int count = me % 2 ? 1 : COUNT;

    MPI_Barrier(comm);
    RECORD(MPI_Bcast(out, count, type, root, comm))
    RECORD(MPI_Bcast(out, 0, type, 0, comm))
    RECORD(MPI_Scatter(input, count, type, out, COUNT, MPI_INT, root, comm))
    RECORD(MPI_Scatter(input, COUNT, MPI_INT, me == root ? MPI_IN_PLACE : out, count, type, root, comm))
    RECORD(MPI_Gather(input, COUNT, MPI_INT, out, count, type, root, comm))
    RECORD(MPI_Gather(me == root ? MPI_IN_PLACE : input, count, type, out, count, type, root, comm))
    RECORD(MPI_Allgather(input, COUNT, MPI_INT, out, count, type, comm))
    RECORD(MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, out, count, type, comm))
    RECORD(MPI_Alltoall(input, count, type, out, COUNT, MPI_INT, comm))
    RECORD(MPI_Alltoall(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, out, COUNT, MPI_INT, comm))
    RECORD(MPI_Reduce(input, out, COUNT, MPI_INT, MPI_MAX, root, comm))
    RECORD(MPI_Reduce(me == 0 ? MPI_IN_PLACE : input, out, COUNT, MPI_INT, MPI_SUM, 0, comm))
    RECORD(MPI_Allreduce(MPI_IN_PLACE, out, COUNT, MPI_INT, MPI_SUM, comm))
    RECORD(MPI_Reduce_scatter_block(input, out, COUNT, MPI_INT, MPI_SUM, comm))
    /* In place, only the first block is defined afterwards. */
    RUN(MPI_Reduce_scatter_block(MPI_IN_PLACE, out, COUNT, MPI_INT, MPI_SUM, comm))
    record("MPI_Reduce_scatter_block in place", COUNT * sizeof(int));
    MPI_Type_free(&spaced);
}

/* A type may hold absolute addresses, and then has no buffer. */
static void absolute(void) {
    int values[2] = {rank + 1, -rank}, lengths[2] = {1, 1};
    MPI_Aint addresses[2];
    MPI_Datatype type;
    for (int i = 0; i < 2; i++) MPI_Get_address(&values[1 - i], &addresses[i]);
    MPI_Type_create_hindexed(2, lengths, addresses, MPI_INT, &type);
    MPI_Type_commit(&type);
    MPI_Bcast(MPI_BOTTOM, 1, type, 1, MPI_COMM_WORLD);
    require(((volatile int *)values)[0] == 2 && ((volatile int *)values)[1] == -1, "MPI_BOTTOM", __LINE__);
    MPI_Type_free(&type);
}

/* Rank 1 cannot enter the barrier until rank 0, which is inside it, has taken a long message. */
static void progress(void) {
    enum { LONG = 4 << 20 };
    char *message = calloc(LONG, 1);
    MPI_Request request = MPI_REQUEST_NULL;
    if (rank == 0) MPI_Irecv(message, LONG, MPI_CHAR, 1, 0, MPI_COMM_WORLD, &request);
    if (rank == 1) usleep(20000), MPI_Ssend(message, LONG, MPI_CHAR, 0, 0, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    free(message);
}

static void *sums(void *comm) {
    for (int i = 0, sum; i < 20; i++) {
        MPI_Allreduce(&i, &sum, 1, MPI_INT, MPI_SUM, *(MPI_Comm *)comm);
        require(sum == i * size, "a sum in a thread", __LINE__);
    }
    return NULL;
}

int main(int argc, char **argv) {
    int level;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    char name[32];
    snprintf(name, sizeof name, "rank-%d", rank);
    results = fopen(name, "w");
    MPI_Comm half, across, copies[2];
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
    collectives(MPI_COMM_WORLD);
    collectives(half);
    collectives(MPI_COMM_SELF);
    operators(MPI_COMM_WORLD);
    absolute();
    progress();

    /* With an even number of ranks, the other half is led by one of the last two. */
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, size - 1 - rank % 2, 0, &across);
    MPI_Barrier(across);
    MPI_Comm_free(&half);

    pthread_t thread;
    for (int i = 0; i < 2; i++) MPI_Comm_dup(MPI_COMM_WORLD, &copies[i]);
    if (level == MPI_THREAD_MULTIPLE && pthread_create(&thread, NULL, sums, &copies[0]) == 0) {
        sums(&copies[1]);
        pthread_join(thread, NULL);
    }
    fclose(results);
    return MPI_Finalize();
}
