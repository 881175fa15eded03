/* Cases in which ranks might send a call different ways, chosen by the argument. */
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "check.h"

static void add(void *in, void *inout, int *count, MPI_Datatype *type) {
    (void)count, (void)type;
    *(long *)inout += *(long *)in;
}

/* Only the real MPI can run the last rank's operator, and that rank's next call suits the fabric. */
static void own_operator(int is_odd_one, int blocks) {
    MPI_Op op;
    MPI_Request request;
    MPI_Op_create(add, 1, &op);
    for (long round = 1, sum; round <= 2; round++) {
        MPI_Op chosen = is_odd_one && round == 1 ? op : MPI_SUM;
        if (blocks) MPI_Reduce(&round, &sum, 1, MPI_LONG, chosen, 0, MPI_COMM_WORLD);
        else MPI_Ireduce(&round, &sum, 1, MPI_LONG, chosen, 0, MPI_COMM_WORLD, &request), MPI_Wait(&request, MPI_STATUS_IGNORE);
        if (rank_in(MPI_COMM_WORLD) == 0) expect(sum, round * size_of(MPI_COMM_WORLD), "a sum with two operators");
    }
}

static void no_descriptors(int is_odd_one) {
    struct rlimit limit;
    MPI_Comm copy;
    MPI_Comm_dup(MPI_COMM_WORLD, &copy);
    getrlimit(RLIMIT_NOFILE, &limit);
    if (is_odd_one) usleep(50000), setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max});
    check_sum(copy, 3, "a sum without descriptors");
    setrlimit(RLIMIT_NOFILE, &limit);
    check_sum(copy, 4, "the next sum");
    check_sum(MPI_COMM_WORLD, 5, "a sum with descriptors");
}

/* Under a ring, the root of a broadcast needs only its neighbour, and gets to the sums while a rank is behind. */
static void late(int is_odd_one) {
    MPI_Op op;
    MPI_Op_create(add, 1, &op);
    for (long count = 0; count < 3; count++) {
        long values[2] = {rank_in(MPI_COMM_WORLD) + 9}, sum;
        if (is_odd_one) usleep(50000);
        MPI_Bcast(values, count, MPI_LONG, 0, MPI_COMM_WORLD);
        if (count) expect(values[0], 9, "a broadcast");
        MPI_Allreduce(&count, &sum, 1, MPI_LONG, op, MPI_COMM_WORLD);
    }
}

/* Sums in place for two seconds by rank 0's clock, so that failures come in their midst. */
static void steady(void) {
    static long values[5000];
    double start = MPI_Wtime();
    for (int goes_on = 1, round = 0; goes_on; round++) {
        for (int at = 0; at < 5000; at++) values[at] = at + round;
        MPI_Allreduce(MPI_IN_PLACE, values, 5000, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
        for (int at = 0; at < 5000; at++) expect(values[at], (at + round) * size_of(MPI_COMM_WORLD), "a sum in place");
        goes_on = MPI_Wtime() - start < 2;
        MPI_Bcast(&goes_on, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
}

/* The halves of one job connect as two jobs would. */
static void connect_halves(void) {
    char port[MPI_MAX_PORT_NAME] = "";
    int rank = rank_in(MPI_COMM_WORLD), side = rank % 2;
    MPI_Comm half, across, whole, again;
    MPI_Comm_split(MPI_COMM_WORLD, side, 0, &half);
    if (rank == 0) MPI_Open_port(MPI_INFO_NULL, port);
    MPI_Bcast(port, sizeof port, MPI_CHAR, 0, MPI_COMM_WORLD);
    (side ? MPI_Comm_connect : MPI_Comm_accept)(port, MPI_INFO_NULL, 0, half, &across);
    MPI_Intercomm_merge(across, side, &whole);
    check_sum(whole, 6, "a sum after connecting");
    /* One side of this inter-communicator descends from the connection, and the other does not. */
    MPI_Comm_split(whole, side, 0, &again);
    MPI_Intercomm_create(side ? again : half, 0, MPI_COMM_WORLD, !side, 0, &across);
    MPI_Intercomm_merge(across, side, &whole);
    check_sum(whole, 7, "a sum of mixed descent");
}

/* MPI-IO makes communicators and collective calls of its own. */
static void file(void) {
    MPI_File file;
    int rank = rank_in(MPI_COMM_WORLD), read = -1;
    MPI_File_open(MPI_COMM_WORLD, "file", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    MPI_File_write_at_all(file, rank * sizeof rank, &(int){rank + 40}, 1, MPI_INT, MPI_STATUS_IGNORE);
    MPI_File_read_at_all(file, rank * sizeof rank, &read, 1, MPI_INT, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
    expect(read, rank + 40, "a collective read");
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int is_odd_one = rank_in(MPI_COMM_WORLD) == size_of(MPI_COMM_WORLD) - 1;
    if (!strcmp(argv[1], "own-operator")) own_operator(is_odd_one, 1);
    if (!strcmp(argv[1], "own-operator-started")) own_operator(is_odd_one, 0);
    if (!strcmp(argv[1], "no-descriptors")) no_descriptors(is_odd_one);
    if (!strcmp(argv[1], "late")) late(is_odd_one);
    if (!strcmp(argv[1], "steady")) steady();
    if (!strcmp(argv[1], "file")) file();
    if (!strcmp(argv[1], "connect")) connect_halves();
    if (!strcmp(argv[1], "absent") && is_odd_one) sleep(30);
    if (strcmp(argv[1], "skips") || !is_odd_one) MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
