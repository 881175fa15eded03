/* Each rank reaches the same MPI calls by another way, and they take turns. It is linked with bindings.f90. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>

#include "check.h"

void start_in_fortran(void);
void split_in_fortran(MPI_Fint *child);
void sum_by_header(int *value, MPI_Fint *comm), sum_by_module(int *value, MPI_Fint *comm), sum_by_f08(int *value, MPI_Fint *comm);

enum { WAYS = 8 };

/* As a foreign-function interface finds it. */
static __typeof__(&MPI_Allreduce) look_up(const char *name) {
    Dl_info library;
    dladdr(dlsym(RTLD_DEFAULT, "PMPI_Wtime"), &library);
    return dlsym(dlopen(library.dli_fname, RTLD_NOW), name);
}

static void sum(int way, int *value, MPI_Comm comm) {
    MPI_Fint handle = MPI_Comm_c2f(comm);
    switch (way) {
    case 0: sum_by_header(value, &handle); break;
    case 1: sum_by_module(value, &handle); break;
    case 2: sum_by_f08(value, &handle); break;
    case 3: PMPI_Allreduce(MPI_IN_PLACE, value, 1, MPI_INTEGER, MPI_SUM, comm); break;
    case 4: look_up("MPI_Allreduce")(MPI_IN_PLACE, value, 1, MPI_INTEGER, MPI_SUM, comm); break;
    case 5: look_up("PMPI_Allreduce")(MPI_IN_PLACE, value, 1, MPI_INTEGER, MPI_SUM, comm); break;
#if MPI_VERSION >= 4
    case 6: MPI_Allreduce_c(MPI_IN_PLACE, value, 1, MPI_INTEGER, MPI_SUM, comm); break;
#endif
    default: MPI_Allreduce(MPI_IN_PLACE, value, 1, MPI_INTEGER, MPI_SUM, comm);
    }
}

int main(int argc, char **argv) {
    if (argc > 1) start_in_fortran();
    else MPI_Init(&argc, &argv);
    int rank = rank_in(MPI_COMM_WORLD), size = size_of(MPI_COMM_WORLD);
    for (int round = 0; round < WAYS; round++) {
        MPI_Comm comm;
        MPI_Fint handle;
        if ((rank + round) % 2) split_in_fortran(&handle), comm = MPI_Comm_f2c(handle);
        else MPI_Comm_split(MPI_COMM_WORLD, 0, 0, &comm);
        int value = round + (1 << 4 * rank);
        sum((rank + round) % WAYS, &value, comm);
        expect(value, round * size + (1 << 4 * size) / 15, "a sum through several bindings");
        MPI_Comm_free(&comm);
    }
    return MPI_Finalize();
}
