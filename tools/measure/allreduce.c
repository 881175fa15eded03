/* Times MPI_Allreduce of floats, checks the sums, and prints the slowest rank's nanoseconds for one call. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { WARMUP = 3 };

/* Small whole numbers add exactly, in any order. */
static float element(int rank, int index) { return (float)((rank + 1) * (index % 13 + 1)); }

static void sum_repeatedly(const float *input, float *sums, int count, int times) {
    while (times-- > 0) MPI_Allreduce(input, sums, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void require(int holds, const char *complaint) {
    if (holds) return;
    fprintf(stderr, "%s\n", complaint);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    require(argc == 3 && atoi(argv[1]) > 0 && atoi(argv[2]) > 0, "usage: allreduce COUNT ITERATIONS");
    int count = atoi(argv[1]), iterations = atoi(argv[2]);

    float *input = calloc(count, sizeof(float)), *sums = calloc(count, sizeof(float));
    require(input && sums, "out of memory");
    for (int index = 0; index < count; index++) input[index] = element(rank, index);

    sum_repeatedly(input, sums, count, WARMUP);
    double start = MPI_Wtime();
    sum_repeatedly(input, sums, count, iterations);
    double seconds = MPI_Wtime() - start, slowest;

    int weight = ranks * (ranks + 1) / 2;
    for (int index = 0; index < count; index++) require(sums[index] == weight * element(0, index), "a sum is wrong");
    MPI_Reduce(&seconds, &slowest, 1, MPI_DOUBLE, MPI_MAX, 0, MPI_COMM_WORLD);
    if (rank == 0) printf("%.0f\n", slowest * 1e9 / iterations);

    free(input);
    free(sums);
    return MPI_Finalize();
}
