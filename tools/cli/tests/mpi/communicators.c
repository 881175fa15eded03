/* Makes twin communicators in every way, and has the ranks reach their first collectives in opposite orders. */
#include <pthread.h>
#include <unistd.h>

#include "check.h"

enum { WAYS = 13 };

static MPI_Comm make(int way, MPI_Request *request, MPI_Comm *pending) {
    MPI_Comm world = MPI_COMM_WORLD, made = MPI_COMM_NULL, step, across;
    MPI_Group all, half;
    int rank = rank_in(world), size = size_of(world), none[4] = {0};
    MPI_Comm_group(world, &all);
    MPI_Group_incl(all, 2, (int[]){rank & ~1, rank | 1}, &half);
    switch (way) {
    case 0: MPI_Comm_idup(world, pending, request); break;
    case 1: MPI_Comm_dup_with_info(world, MPI_INFO_NULL, &made); break;
    case 2: MPI_Comm_split(world, rank / 2, 0, &made); break;
    case 3: MPI_Comm_split_type(world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &made); break;
    case 4: MPI_Comm_create(world, all, &made); break;
    case 5:
        /* The halves make different numbers of these, which must not show in the ids of what comes after. */
        for (int i = 0; i <= rank / 2; i++) MPI_Comm_create_group(world, half, 7, &made);
        break;
    case 6:
        MPI_Cart_create(world, 2, (int[]){2, size / 2}, none, 1, &step);
        MPI_Cart_sub(step, (int[]){0, 1}, &made);
        break;
    case 7: MPI_Graph_create(world, size, none, none, 0, &made); break;
    case 8: MPI_Dist_graph_create(world, 0, none, none, none, none, MPI_INFO_NULL, 0, &made); break;
    case 9: MPI_Dist_graph_create_adjacent(world, 0, none, none, 0, none, none, MPI_INFO_NULL, 0, &made); break;
    case 10:
        MPI_Comm_split(world, rank > 0, 0, &step);
        MPI_Intercomm_create(step, 0, world, rank == 0, 7, &across);
        MPI_Comm_split(across, 0, 0, &step);
        MPI_Intercomm_merge(step, rank == 0, &made);
        break;
#if MPI_VERSION >= 4
    case 11: MPI_Comm_create_from_group(all, "twin", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &made); break;
#endif
    default: MPI_Comm_dup(world, &made);
    }
    return made;
}

struct twin {
    MPI_Comm comm;
    int index;
};

static void *sum(void *argument) {
    struct twin *twin = argument;
    if (rank_in(MPI_COMM_WORLD) % 2 == twin->index) usleep(30000);
    check_sum(twin->comm, twin->index ? 1000 : 1, "a twin's first sum");
    return NULL;
}

int main(int argc, char **argv) {
    int level;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
    expect(level, MPI_THREAD_MULTIPLE, "MPI_Init_thread");
    for (int way = 0; way < WAYS; way++) {
        struct twin twins[2] = {{.index = 0}, {.index = 1}};
        MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
        MPI_Comm pending[2];
        pthread_t thread;
        for (int i = 0; i < 2; i++) twins[i].comm = make(way, &requests[i], &pending[i]);
        for (int i = 0; i < 2; i++) MPI_Wait(&requests[(i + rank_in(MPI_COMM_WORLD)) % 2], MPI_STATUS_IGNORE);
        for (int i = 0; i < 2 && way == 0; i++) twins[i].comm = pending[i];
        pthread_create(&thread, NULL, sum, &twins[0]);
        sum(&twins[1]);
        pthread_join(thread, NULL);
    }
    return MPI_Finalize();
}
