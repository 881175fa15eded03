/* One of two jobs of two ranks, which make the same communicators at the same moments. The arguments are a file through
 * which the four keep in step, and this job's value. With a third, this job spawns the other. */
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"

enum { PROCESSES = 4, ROUNDS = 60 };

int main(int argc, char **argv) {
    MPI_Comm other, copy;
    MPI_Init(&argc, &argv);
    MPI_Comm_get_parent(&other);
    if (argc > 3)
        MPI_Comm_spawn(argv[0], (char *[]){argv[1], "5000", NULL}, 2, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &other, MPI_ERRCODES_IGNORE);
    /* A child's first collective comes when nothing shows any more that it is one. */
    if (other != MPI_COMM_NULL) MPI_Comm_disconnect(&other);

    int file = open(argv[1], O_RDWR | O_CREAT, 0600);
    expect(ftruncate(file, sizeof(atomic_int)), 0, "ftruncate");
    atomic_int *steps = mmap(NULL, sizeof *steps, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    for (int round = 1; round <= ROUNDS; round++) {
        MPI_Comm_dup(MPI_COMM_WORLD, &copy);
        for (++*steps; *steps < round * PROCESSES;) sched_yield();
        /* Rank 0 of one job and rank 1 of the other come first, and would make a whole group. */
        if (rank_in(copy) == (atol(argv[2]) > 1)) usleep(3000);
        check_sum(copy, atol(argv[2]), "a job's own sum");
        MPI_Comm_free(&copy);
    }
    return MPI_Finalize();
}
