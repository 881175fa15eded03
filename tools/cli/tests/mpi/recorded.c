/* Every way to send and to wait that a recording must follow. Four ranks send 40 messages, and make 10 collectives. */
#include <time.h>
#include <unistd.h>

#include "check.h"

static void add(void *from, void *to, int *count, MPI_Datatype *type) {
    (void)type;
    for (int at = 0; at < *count; at++) ((int *)to)[at] += ((int *)from)[at];
}

int main(int argc, char **argv) {
    static char out[1 << 18], in[1 << 20];
    MPI_Init(&argc, &argv);
    MPI_Comm world = MPI_COMM_WORLD, half;
    int rank = rank_in(world), next = (rank + 1) % 4, previous = (rank + 3) % 4, flag = 0, which, value = 1, total;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Message held;

    /* Computing counts, and sleeping does not. */
    for (clock_t start = clock(); rank == 2 && clock() - start < CLOCKS_PER_SEC / 2;) {}
    if (rank == 1) sleep(1);
    MPI_Sendrecv(out, sizeof out, MPI_CHAR, next, 1, in, sizeof in, MPI_CHAR, MPI_ANY_SOURCE, MPI_ANY_TAG, world, MPI_STATUS_IGNORE);
    MPI_Barrier(world);
    for (int way = 0; way < 5; way++) {
        MPI_Irecv(in, 8, MPI_CHAR, MPI_ANY_SOURCE, 2, world, requests);
        MPI_Isend(out, 8, MPI_CHAR, next, 2, world, requests + 1);
        int ended, indices[2];
        if (way == 0) MPI_Wait(requests, MPI_STATUS_IGNORE);
        if (way == 1) MPI_Waitany(2, requests, &which, MPI_STATUS_IGNORE);
        if (way == 2) MPI_Waitsome(2, requests, &ended, indices, statuses);
        for (flag = 0; way == 3 && !flag;) MPI_Testall(2, requests, &flag, statuses), usleep(1000);
        MPI_Waitall(2, requests, statuses);
    }
    MPI_Recv_init(in, 8, MPI_CHAR, previous, 3, world, requests);
    MPI_Send_init(out, 8, MPI_CHAR, next, 3, world, requests + 1);
    for (int turn = 0; turn < 3; turn++) MPI_Startall(2, requests), MPI_Waitall(2, requests, statuses);
    MPI_Request_free(requests), MPI_Request_free(requests + 1);
    MPI_Irecv(in, 8, MPI_CHAR, previous, 99, world, requests);
    MPI_Cancel(requests), MPI_Wait(requests, MPI_STATUS_IGNORE);
    MPI_Send(out, 8, MPI_CHAR, MPI_PROC_NULL, 0, world);

    MPI_Comm_split(world, rank % 2, -rank, &half);
    MPI_Isend(out, 8, MPI_CHAR, 1 - rank_in(half), 4, half, requests);
    MPI_Mprobe(MPI_ANY_SOURCE, 4, half, &held, MPI_STATUS_IGNORE);
    MPI_Mrecv(in, 8, MPI_CHAR, &held, MPI_STATUS_IGNORE), MPI_Wait(requests, MPI_STATUS_IGNORE);
    check_sum(half, 5, "a half's sum");

    int counts[] = {1, 2000, 0, 30}, offsets[] = {0, 1, 2001, 2001}, mine[4], places[4];
    for (int at = 0; at < 4; at++) mine[at] = counts[rank], places[at] = at * counts[rank];
    MPI_Op op;
    MPI_Op_create(add, 1, &op);
    MPI_Allreduce(&value, &total, 1, MPI_INT, op, world);
    MPI_Ibcast(out, 1000, MPI_INT, 3, world, requests);
    MPI_Gatherv(out + 4000, counts[rank], MPI_INT, in, counts, offsets, MPI_INT, 1, world);
    MPI_Wait(requests, MPI_STATUS_IGNORE);
    MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, in, counts, offsets, MPI_INT, world);
    MPI_Alltoallv(out, counts, offsets, MPI_INT, in, mine, places, MPI_INT, world);
    MPI_Reduce_scatter(out, in, counts, MPI_INT, MPI_MAX, world);
    MPI_Scatter(out, 10, MPI_DOUBLE, in, 10, MPI_DOUBLE, 2, world);

    MPI_Scan(&value, &total, 1, MPI_INT, MPI_SUM, world);
    expect(total, rank + 1, "a scan");
    MPI_Comm ring;
    MPI_Cart_create(world, 1, (int[]){4}, (int[]){1}, 0, &ring);
    MPI_Neighbor_allgather(&rank, 1, MPI_INT, mine, 1, MPI_INT, ring);
    expect(mine[0], previous, "a neighbour's rank");
    return MPI_Finalize();
}
