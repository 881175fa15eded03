/* Calls at the edges of what MPI allows, chosen by the argument. Each passes without the fabric too. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "check.h"

static int rank, size;

/* Short names into long slots. The standard forbids it, and both MPIs run it, though only the first lands as meant. */
static void short_gather(void) {
    char all[4][64] = {{0}};
    MPI_Gather("host", 5, MPI_CHAR, all, 64, MPI_CHAR, 0, MPI_COMM_WORLD);
    if (rank == 0) expect(strlen(all[0]), 4, "a short gather");
}

/* Only rank 0 makes these calls, so they must not count as collectives. */
static void rejected(void) {
    int in[2] = {1, 2}, out[8];
    MPI_Datatype uncommitted;
    MPI_Type_contiguous(2, MPI_INT, &uncommitted);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    if (rank == 0) {
        int errors[] = {
            MPI_Bcast(in, 1, MPI_INT, size, MPI_COMM_WORLD),
            MPI_Bcast(in, -1, MPI_INT, 0, MPI_COMM_WORLD),
            MPI_Bcast(in, 1, uncommitted, 0, MPI_COMM_WORLD),
            MPI_Reduce(in, in, 2, MPI_INT, MPI_SUM, 0, MPI_COMM_WORLD),
            MPI_Allreduce(in, in, 2, MPI_INT, MPI_SUM, MPI_COMM_WORLD),
            MPI_Allreduce(in, out, 1, MPI_INT, MPI_OP_NULL, MPI_COMM_WORLD),
            MPI_Allgather(in, 1, MPI_DATATYPE_NULL, out, 1, MPI_INT, MPI_COMM_WORLD),
            MPI_Gatherv(in, 1, MPI_INT, out, (int[]){1, -1, 1, 1}, (int[]){0, 1, 2, 3}, MPI_INT, 0, MPI_COMM_WORLD),
        };
        for (size_t at = 0; at < sizeof errors / sizeof *errors; at++) expect(errors[at] ? -1 : (long)at, -1, "an invalid call");
    }
    MPI_Type_free(&uncommitted);
}

static long *device;

static void reach_device(int signal) { (void)signal, mprotect(device, sizeof *device, PROT_READ | PROT_WRITE); }

/* Memory that is out of reach until the real MPI touches it stands in for a GPU's. First all ranks use it, and then one. */
static void on_device(void) {
    device = mmap(NULL, sizeof *device, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    signal(SIGSEGV, reach_device);
    for (int first = 0; first < size; first += size - 1) {
        long sum;
        *device = rank;
        if (rank >= first) mprotect(device, sizeof *device, PROT_NONE);
        MPI_Allreduce(device, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
        expect(sum, size * (size - 1) / 2, "a sum on a device");
    }
}

static int sum_at_deletion(MPI_Comm comm, int key, void *value, void *extra) {
    (void)key, (void)value, (void)extra;
    check_sum(comm, 2, "a sum in a callback");
    return MPI_SUCCESS;
}

static void callbacks(void) {
    int key;
    MPI_Comm copy;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, sum_at_deletion, &key, NULL);
    for (int round = 0; round < 300; round++) {
        MPI_Comm_dup(MPI_COMM_WORLD, &copy);
        MPI_Comm_set_attr(copy, key, NULL);
        MPI_Comm_free(&copy);
    }
}

/* Rank 0 starts a communicator's first calls before any other rank can, frees it, and then waits for something else. */
static void overlap(void) {
    enum { MANY = 1500 };
    static long sums[MANY];
    static MPI_Request requests[MANY + 1];
    int all[4], token = 0;
    MPI_Comm copy;
    MPI_Comm_dup(MPI_COMM_WORLD, &copy);
    if (rank > 0) MPI_Recv(&token, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Iscatterv((int[]){5, 6, 7, 8}, (int[]){1, 1, 1, 1}, (int[]){3, 2, 1, 0}, MPI_INT, all, 1, MPI_INT, 0, MPI_COMM_WORLD, &requests[MANY]);
    for (int at = 0; at < MANY; at++) sums[at] = at, MPI_Iallreduce(MPI_IN_PLACE, &sums[at], 1, MPI_LONG, MPI_SUM, copy, &requests[at]);
    MPI_Comm_free(&copy);
    for (int to = 1; rank == 0 && to < size; to++) MPI_Send(&token, 1, MPI_INT, to, 0, MPI_COMM_WORLD);
    if (rank == 0) MPI_Recv(&token, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (int at = MANY; at >= 0; at--) MPI_Wait(&requests[at], MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(&token, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
    expect(all[0], 8 - rank, "a scatter");
    for (int at = 0; at < MANY; at++) expect(sums[at], at * size, "one of many sums");
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    rank = rank_in(MPI_COMM_WORLD), size = size_of(MPI_COMM_WORLD);
    if (!strcmp(argv[1], "short-gather")) short_gather();
    if (!strcmp(argv[1], "rejected")) rejected();
    if (!strcmp(argv[1], "device")) on_device();
    if (!strcmp(argv[1], "callbacks")) callbacks();
    if (!strcmp(argv[1], "overlap")) overlap();
    check_sum(MPI_COMM_WORLD, 1, "the last sum");
    return MPI_Finalize();
}
