/* A job is the processes of one MPI_COMM_WORLD. A run may have many, at once or in turn, and each gets its own id. */

#pragma once

#include <mpi.h>
#include <stdarg.h>
#include <time.h>

#include "attach.h"
#include "route.h"

/* How long a rank may be missing after MPI_Init has returned at another. MPI_Init itself usually waits for all. */
#define ENROLMENT_NS(ranks) (UINT64_C(3000000000) + UINT64_C(20000000) * (ranks))

static struct {
    const char *folder;
    /* For each kind of collective, its algorithm as a character counted from 0. */
    const char *algorithms;
    uint64_t timeout_ns;
    /* 0 for a job that stays off the fabric. */
    uint64_t id;
    int rank;
    /* 0 until MPI has started. */
    pid_t pid;
    /* Where the calls go on a communicator that has no id. */
    _Atomic enum route fallback;
    /* This process alone. Its errors are returned, and are none of the program's business. */
    MPI_Comm quiet;
} job = {.fallback = NO_WORLD};

static uint64_t clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

static uint64_t now_ns(void) { return clock_ns(CLOCK_MONOTONIC); }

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

static void lose_endpoint(void) { abort_job("the endpoint of rank %d has gone", job.rank); }

static void *allocate(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) abort_job("rank %d is out of memory", job.rank);
    return memory;
}

/* An id made of another and a number. Whatever comes of 0, which is no id, has none either. */
static uint64_t derive(uint64_t id, uint64_t number) {
    uint64_t mixed = id;
    for (int round = 0; round < 2; round++) {
        mixed = (mixed ^ mixed >> 32) * 0x9e3779b97f4a7c15u;
        mixed = (mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9u + number;
    }
    return id == 0 ? 0 : mixed ? mixed : 1;
}

static uint64_t derive_from_text(uint64_t id, const char *text) {
    while (text && *text) id = derive(id, *text++);
    return id;
}

/* What tells this job from the others of the run. A PMIx launcher gives it a namespace within its own folder, and
 * MPICH's starts a process for each job, to which the ranks have a socket. Folders and processes differ from machine to
 * machine, but a run that spans several has only one job. */
static uint64_t launch_id(void) {
    const char *namespace = getenv("PMIX_NAMESPACE"), *port = getenv("PMI_PORT"), *socket = getenv("PMI_FD");
    if (getenv("GENZ_MPI_SPANS")) return derive_from_text(1, namespace);
    struct ucred launcher = {.pid = namespace || port ? 0 : getppid()};
    if (socket) getsockopt(atoi(socket), SOL_SOCKET, SO_PEERCRED, &launcher, &(socklen_t){sizeof launcher});
    uint64_t id = derive_from_text(derive(1, launcher.pid), port);
    return derive_from_text(derive_from_text(id, namespace), getenv("PMIX_SERVER_TMPDIR"));
}

/* The words of a Join that come before its ranks. */
enum { JOIN_WORDS = 5 };

/* `ranks` may be NULL for the first so many. */
static void send_join(uint64_t token, uint64_t key, uint64_t timeout_ns, int size, const int *ranks) {
    uint64_t *record = allocate(JOIN_WORDS + size, sizeof *record);
    memcpy(record, (uint64_t[JOIN_WORDS]){CALL_JOIN, token, key, timeout_ns, size}, JOIN_WORDS * sizeof *record);
    for (int rank = 0; rank < size; rank++) record[JOIN_WORDS + rank] = ranks ? ranks[rank] : rank;
    send_record(record, (JOIN_WORDS + size) * sizeof *record);
    free(record);
}

static void send_release(uint64_t group) { send_record((uint64_t[]){CALL_RELEASE, 0, group}, 3 * sizeof group); }

/* The ranks learn that all of them have the shim by making a group, since the manager gives that to all or to none. */
static enum route enrol(uint64_t id, int size) {
    if (sizeof(struct post) / 8 + 1 + size > MAX_RECORD_WORDS) return NO_ENDPOINT;
    if (!attach(job.folder, job.rank)) {
        fprintf(stderr, "genz: rank %d cannot attach to an endpoint: %s\n", job.rank, strerror(errno));
        return NO_ENDPOINT;
    }
    send_join(0, id, ENROLMENT_NS(size), size, NULL);
    if (only_reply() != REPLY_JOINED) return endpoint.reply[2] == TIMED_OUT ? UNSEEN_RANK : NO_ENDPOINT;
    send_release(endpoint.reply[2]);
    return FABRIC;
}

/* Comes after MPI_Init. It gives the job an id at all of its ranks, or at none. */
static void start_job(void) {
    int size;
    MPI_Comm parent;
    PMPI_Comm_rank(MPI_COMM_WORLD, &job.rank);
    PMPI_Comm_size(MPI_COMM_WORLD, &size);
    PMPI_Comm_get_parent(&parent);
    const char *timeout = getenv("GENZ_MPI_TIMEOUT_NS");
    job.algorithms = getenv("GENZ_MPI_ALGORITHMS");
    job.folder = timeout && job.algorithms && strlen(job.algorithms) == KINDS ? getenv("GENZ_MPI_FOLDER") : NULL;
    job.timeout_ns = timeout ? strtoull(timeout, NULL, 10) : 0;
    job.pid = getpid();
    uint64_t id = launch_id();
    /* The endpoints of a spawned job's ranks are its parents'. */
    job.fallback = !job.folder ? NO_ENDPOINT : parent != MPI_COMM_NULL ? OUTSIDER : enrol(id, size);
    if (job.fallback != FABRIC) return;
    PMPI_Comm_split(MPI_COMM_SELF, 0, 0, &job.quiet);
    PMPI_Comm_set_errhandler(job.quiet, MPI_ERRORS_RETURN);
    job.id = id, job.fallback = OUTSIDER;
}
