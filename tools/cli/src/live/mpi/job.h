/* A job is the processes of one MPI_COMM_WORLD. A run may have many, at once or in turn, and each gets its own id. */

#pragma once

#include <mpi.h>
#include <stdarg.h>
#include <stdlib.h>
#include <time.h>

#include "attach.h"
#include "registry.h"
#include "route.h"

/* How long a rank may be missing after MPI_Init has returned at another. MPI_Init itself usually waits for all. */
#define ENROLMENT_NS 2000000000u

static struct {
    const char *folder;
    /* For each kind of collective, its algorithm as a character counted from 0. */
    const char *algorithms;
    uint64_t timeout_ns;
    char path[4096];
    struct registry *registry;
    /* This process was the nth to enrol. */
    int nth;
    int rank;
    /* 0 until MPI has started. */
    _Atomic pid_t pid;
    /* Where the calls go on a communicator that has no id. */
    enum route fallback;
} job;

static uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

/* Ends the job whatever the error handler, since the other ranks would wait for this one. */
__attribute__((noreturn, format(printf, 1, 2))) static void abort_job(const char *format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "genz: %s\n", text);
    PMPI_Abort(MPI_COMM_WORLD, 1);
    _exit(1);
}

static void *allocate(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) abort_job("rank %d is out of memory", job.rank);
    return memory;
}

static struct comm_entry *entry_for(uint64_t id) {
    struct comm_entry *entry = find_entry(job.registry, id);
    if (!entry) abort_job("the job has more than %d communicators at once", ENTRIES - 1);
    return entry;
}

/* What tells this job from the others that are starting. A PMIx launcher gives it a namespace within its own folder,
 * and MPICH's starts a process for each job, to which the ranks have a socket. */
static uint64_t launch_id(void) {
    const char *namespace = getenv("PMIX_NAMESPACE"), *port = getenv("PMI_PORT"), *socket = getenv("PMI_FD");
    struct ucred launcher = {.pid = namespace || port ? 0 : getppid()};
    if (socket) getsockopt(atoi(socket), SOL_SOCKET, SO_PEERCRED, &launcher, &(socklen_t){sizeof launcher});
    uint64_t id = derive_from_text(derive(1, launcher.pid), port);
    return derive_from_text(derive_from_text(id, namespace), getenv("PMIX_SERVER_TMPDIR"));
}

/* Comes before MPI_Init. */
static void enrol(void) {
    if (job.registry) return;
    const char *timeout = getenv("GENZ_MPI_TIMEOUT_NS");
    job.algorithms = getenv("GENZ_MPI_ALGORITHMS");
    job.folder = timeout && job.algorithms && strlen(job.algorithms) == KINDS ? getenv("GENZ_MPI_FOLDER") : NULL;
    if (!job.folder) return;
    job.timeout_ns = strtoull(timeout, NULL, 10);
    snprintf(job.path, sizeof job.path, "%s/%016llx.job", job.folder, (unsigned long long)launch_id());
    if ((job.registry = open_registry(job.path))) job.nth = ++job.registry->ranks;
}

/* Comes after MPI_Init, and gives the job's id, or 0 at all ranks if it is to stay off the fabric. The first rank to
 * decide does so for all, and unlinks the registry so that no later job finds it. */
static uint64_t settle_job(void) {
    enum { INCOMPLETE = 1 };
    int size;
    MPI_Comm parent;
    PMPI_Comm_rank(MPI_COMM_WORLD, &job.rank);
    PMPI_Comm_size(MPI_COMM_WORLD, &size);
    PMPI_Comm_get_parent(&parent);
    job.fallback = NO_ENDPOINT;
    if (!job.registry) return 0;

    uint64_t undecided = 0, deadline = now_ns() + ENROLMENT_NS;
    while (job.registry->ranks < size && !job.registry->job && now_ns() < deadline) usleep(1000);
    int ranks = job.registry->ranks;
    uint64_t id = ranks == size ? derive(deadline, getpid()) | 2 : INCOMPLETE;
    if (atomic_compare_exchange_strong(&job.registry->job, &undecided, id)) {
        unlink(job.path);
        if (id == INCOMPLETE)
            fprintf(stderr, "genz: a job uses the real MPI: the shim saw %d of its %d ranks start\n", ranks, size);
    }
    bool is_complete = job.registry->job != INCOMPLETE && job.nth <= size;
    job.fallback = is_complete ? OUTSIDER : UNSEEN_RANK;
    /* The endpoints of a spawned job's ranks are its parents'. */
    return is_complete && parent == MPI_COMM_NULL ? job.registry->job : 0;
}
