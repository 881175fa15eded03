/* Takes over MPI's collectives through the profiling interface, and runs them on the fabric of `genz mpirun`.
 *
 * Every rank must make the same choice between the fabric and the real MPI. So a choice rests only on what the
 * standard makes equal at all ranks: the communicator, the number of bytes, and a reduction's type and operator.
 * Whatever can go wrong at one rank alone does so when a communicator is first used, where the ranks compare notes.
 *
 * Each communicator has its own attachment, so threads that use different ones share nothing.
 */

#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "attach.h"
#include "operands.h"

/* Where a call went, and why. */
enum route { FABRIC, INTERCOMMUNICATOR, OUTSIDER, NO_ENDPOINT, NO_GROUP, USER_OP, TYPE, TOO_LONG, INVALID, NOT_TAKEN, ROUTES };

static const char *const REASONS[ROUTES] = {
    [FABRIC] = "",
    [INTERCOMMUNICATOR] = "an inter-communicator",
    [OUTSIDER] = "a communicator with processes of another job",
    [NO_ENDPOINT] = "a rank could not attach to an endpoint",
    [NO_GROUP] = "the fabric could not make the group",
    [USER_OP] = "a user-defined operator",
    [TYPE] = "the fabric lacks this operator for this type",
    [TOO_LONG] = "2 GiB or more at one rank",
    [INVALID] = "an invalid argument",
    [NOT_TAKEN] = "not a collective that the fabric takes",
};

/* One MPI function's calls. It joins the list when it is first called. */
struct tally {
    const char *name;
    atomic_ullong calls[ROUTES];
    atomic_bool is_listed;
    struct tally *next;
};

/* A communicator's place on the fabric, kept as one of its attributes. */
struct seat {
    enum route route;
    int rank, size;
    uint64_t group;
    struct attachment at;
};

/* One side of a collective at this rank: blocks of `count` elements of `type`. */
struct side {
    const void *buffer;
    int count;
    MPI_Datatype type;
    size_t blocks;
};

static struct {
    const char *folder;
    /* A digit for each kind of collective. */
    const char *algorithms;
    uint64_t timeout_ns;
    int keyval, rank;
    bool is_spawned;
    pid_t pid;
    atomic_uint keys;
    _Atomic(struct tally *) tallies;
} job;

static void count_call(struct tally *tally, enum route route) {
    if (!atomic_load(&tally->is_listed) && !atomic_exchange(&tally->is_listed, true))
        tally->next = atomic_exchange(&job.tallies, tally);
    atomic_fetch_add_explicit(&tally->calls[route], 1, memory_order_relaxed);
}

/* Leaves the counts where `genz mpirun` adds them up. A forked child has a copy of them, and keeps quiet. */
__attribute__((destructor)) static void write_tallies(void) {
    if (!job.folder || job.pid != getpid()) return;
    char path[4096];
    snprintf(path, sizeof path, "%s/%d.calls", job.folder, (int)job.pid);
    FILE *file = fopen(path, "a");
    if (!file) return;
    for (struct tally *tally = job.tallies; tally; tally = tally->next)
        for (int route = 0; route < ROUTES; route++)
            if (tally->calls[route]) fprintf(file, "%s\t%s\t%llu\n", tally->name, REASONS[route], atomic_load(&tally->calls[route]));
    fclose(file);
}

/* Another rank may be unable to enter the collective until this one has done its part of some earlier message.
 * A probe that finds nothing drives MPI's progress, though in MPICH not one on MPI_COMM_SELF. Probes are few at
 * first, since they take the processor from a fabric that is only busy. */
static void make_progress(unsigned times) {
    int found;
    for (unsigned probes = times < 48 ? 1u << times / 8 : 64; probes > 0; probes--)
        PMPI_Iprobe(job.rank, 32767, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

static int free_seat(MPI_Comm comm, int keyval, void *seat, void *extra) {
    (void)comm, (void)keyval, (void)extra;
    detach(&((struct seat *)seat)->at);
    free(seat);
    return MPI_SUCCESS;
}

static void start_job(void) {
    const char *timeout = getenv("GENZ_MPI_TIMEOUT_NS");
    MPI_Comm parent;
    job.algorithms = getenv("GENZ_MPI_ALGORITHMS");
    job.folder = timeout && job.algorithms && strlen(job.algorithms) == KINDS ? getenv("GENZ_MPI_FOLDER") : NULL;
    job.timeout_ns = timeout ? strtoull(timeout, NULL, 10) : 0;
    job.pid = getpid();
    PMPI_Comm_rank(MPI_COMM_WORLD, &job.rank);
    PMPI_Comm_get_parent(&parent);
    job.is_spawned = parent != MPI_COMM_NULL;
    PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, free_seat, &job.keyval, NULL);
}

/* Whether MPI is running. If not, the real function is the one to complain. */
static bool is_running(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int initialized, finalized;
    PMPI_Initialized(&initialized);
    PMPI_Finalized(&finalized);
    return initialized && !finalized && pthread_once(&once, start_job) == 0;
}

/* Writes each member's rank in MPI_COMM_WORLD, which is its rank on the fabric. */
static enum route list_members(MPI_Comm comm, int size, uint64_t *ranks) {
    MPI_Group group, world;
    enum route route = job.is_spawned ? OUTSIDER : FABRIC;
    PMPI_Comm_group(comm, &group);
    PMPI_Comm_group(MPI_COMM_WORLD, &world);
    for (int rank = 0, in_world; rank < size; rank++) {
        PMPI_Group_translate_ranks(group, 1, &rank, world, &in_world);
        ranks[rank] = in_world;
        if (in_world == MPI_UNDEFINED) route = OUTSIDER;
    }
    PMPI_Group_free(&group);
    PMPI_Group_free(&world);
    return route;
}

/* Says why the fabric is not used, once in a process. */
static enum route give_up(struct seat *seat, enum route route) {
    static atomic_flag has_spoken = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&has_spoken))
        fprintf(stderr, "genz: rank %d uses the real MPI for a communicator: %s\n", job.rank, seat->at.error);
    return route;
}

/* Makes the communicator's group on the fabric. It is collective, and gives the same at all ranks. */
static enum route join(MPI_Comm comm, struct seat *seat) {
    enum { HEAD = 5 };
    uint64_t *record = seat->size <= MAX_RECORD_WORDS - HEAD ? calloc(HEAD + seat->size, sizeof *record) : NULL;
    enum route route = record && job.folder ? list_members(comm, seat->size, record + HEAD) : NO_ENDPOINT;
    if (route == FABRIC && !attach(&seat->at, job.folder, job.rank)) route = give_up(seat, NO_ENDPOINT);

    /* Threads may be making groups of the same ranks at once, so rank 0 gives this one a key of its own. */
    int64_t notes[] = {route, seat->rank == 0 ? (int64_t)job.rank << 32 | atomic_fetch_add(&job.keys, 1) : 0};
    PMPI_Allreduce(MPI_IN_PLACE, notes, 2, MPI_INT64_T, MPI_MAX, comm);
    if (notes[0] == FABRIC) {
        memcpy(record, (uint64_t[HEAD]){CALL_JOIN, 0, notes[1], job.timeout_ns, seat->size}, HEAD * sizeof *record);
        if (!call(&seat->at, record, (HEAD + seat->size) * sizeof *record, REPLY_JOINED)) notes[0] = give_up(seat, NO_GROUP);
        seat->group = seat->at.reply[2];
        PMPI_Allreduce(MPI_IN_PLACE, notes, 1, MPI_INT64_T, MPI_MAX, comm);
    }
    if (notes[0] != FABRIC) detach(&seat->at);
    free(record);
    return notes[0];
}

static struct seat *seat_of(MPI_Comm comm) {
    static struct seat invalid = {.route = INVALID};
    struct seat *seat;
    int found, is_inter;
    if (!is_running() || comm == MPI_COMM_NULL || PMPI_Comm_get_attr(comm, job.keyval, &seat, &found) != MPI_SUCCESS)
        return &invalid;
    if (found) return seat;
    if (!(seat = calloc(1, sizeof *seat))) PMPI_Abort(comm, ENOMEM);
    seat->at.socket = -1;
    seat->at.idle = make_progress;
    PMPI_Comm_rank(comm, &seat->rank);
    PMPI_Comm_size(comm, &seat->size);
    PMPI_Comm_test_inter(comm, &is_inter);
    seat->route = is_inter ? INTERCOMMUNICATOR : join(comm, seat);
    PMPI_Comm_set_attr(comm, job.keyval, seat);
    return seat;
}

/* A collective as this rank sees it. A side that this rank does not have has no blocks, and is never looked at. */
struct collective {
    MPI_Comm comm;
    struct seat *seat;
    enum kind kind;
    int root;
    struct side give, get;
    /* Which block of the buffer to give, where the operation is in place. */
    size_t own_block;
    /* A root that scatters in place gets its block from the fabric, and leaves it there. */
    bool discards;
    bool reduces;
    MPI_Op op;
    struct operands giving, getting;
};

static bool describe(const struct collective *c, const struct side *side, struct operands *is) {
    MPI_Count size;
    if (side->blocks == 0) return true;
    if (side->count < 0 || side->type == MPI_DATATYPE_NULL || side->buffer == MPI_IN_PLACE) return false;
    if (c->reduces) {
        *is = operands_of(side->type, c->op);
    } else {
        if (PMPI_Type_size_x(side->type, &size) != MPI_SUCCESS) return false;
        *is = (struct operands){.form = PACKED, .type = U8, .op = SUM, .parts = size, .size = size};
    }
    return true;
}

static size_t block_bytes(const struct side *side, const struct operands *is) {
    size_t bytes;
    return __builtin_mul_overflow((size_t)side->count, is->size, &bytes) ? SIZE_MAX : bytes;
}

static enum route choose(struct collective *c) {
    if (c->seat->route != FABRIC) return c->seat->route;
    if (c->kind == BARRIER) return FABRIC;
    if (c->root < 0 || c->root >= c->seat->size || (c->reduces && c->op == MPI_OP_NULL)) return INVALID;
    if (!describe(c, &c->give, &c->giving) || !describe(c, &c->get, &c->getting)) return INVALID;
    const struct operands *is = c->give.blocks ? &c->giving : &c->getting;
    size_t block = block_bytes(c->give.blocks ? &c->give : &c->get, is);
    if (c->get.blocks && block != block_bytes(&c->get, &c->getting)) return INVALID;
    if (is->op == NO_OP) return USER_OP;
    if (is->type == NO_TYPE) return TYPE;
    /* The limit is on the rank that has the most, so that the others choose as it does. */
    bool is_one_block = c->kind == BROADCAST || c->kind == REDUCE || c->kind == ALL_REDUCE;
    return block > MAX_BYTES / (is_one_block ? 1 : c->seat->size) ? TOO_LONG : FABRIC;
}

static const void *block_at(const struct side *side, size_t block) {
    MPI_Aint lower, extent = 0;
    if (block > 0) PMPI_Type_get_extent(side->type, &lower, &extent);
    return (const char *)side->buffer + (MPI_Aint)block * side->count * extent;
}

static int run(const struct collective *c, const char *name) {
    struct attachment *at = &c->seat->at;
    const struct side *side = c->give.blocks ? &c->give : &c->get;
    const struct operands *is = c->give.blocks ? &c->giving : &c->getting;
    size_t given = c->give.blocks * c->give.count, got = c->get.blocks * c->get.count;
    struct post post = {
        .verb = CALL_POST,
        .group = c->seat->group,
        .input_len = given * c->giving.size,
        .output_len = got * c->getting.size,
        .kind = c->kind,
        .type = c->reduces ? is->type : U8,
        .op = c->reduces ? is->op : SUM,
        .root = c->root,
        .count = side->count * is->parts,
        .algorithm = job.algorithms[c->kind] - '0',
    };
    int error = load(&c->giving, block_at(&c->give, c->own_block), given, c->give.type, at->memory, c->comm);
    if (error != MPI_SUCCESS) return error;
    at->is_brief = post.input_len + post.output_len <= BRIEF_BYTES;
    if (!call(at, &post, sizeof post, REPLY_COMPLETED)) {
        fprintf(stderr, "genz: %s failed at rank %d: %s\n", name, job.rank, at->error);
        PMPI_Comm_call_errhandler(c->comm, MPI_ERR_OTHER);
        return MPI_ERR_OTHER;
    }
    return store(&c->getting, output_of(at, &post), c->discards ? 0 : got, c->get.type, (void *)c->get.buffer, c->comm);
}

/* The end of each wrapper: runs `c` on the fabric, or else the real function on these arguments. */
#define OFFLOAD(function, c, ...)                                                                                      \
    static struct tally tally = {.name = #function};                                                                   \
    enum route route = choose(&c);                                                                                     \
    count_call(&tally, route);                                                                                         \
    return route == FABRIC ? run(&c, tally.name) : P##function(__VA_ARGS__)

static struct collective collective(MPI_Comm comm, enum kind kind, int root) {
    return (struct collective){.comm = comm, .seat = seat_of(comm), .kind = kind, .root = root};
}

static struct collective reduction(MPI_Comm comm, enum kind kind, int root, const void *send, void *receive, int count,
                                   MPI_Datatype type, MPI_Op op) {
    struct collective c = collective(comm, kind, root);
    bool gets = kind != REDUCE || c.seat->rank == root;
    c.reduces = true;
    c.op = op;
    c.give = (struct side){send == MPI_IN_PLACE && gets ? receive : send, count, type, kind == REDUCE_SCATTER ? c.seat->size : 1};
    c.get = (struct side){receive, count, type, gets};
    return c;
}

/* Gives one block, which in place is this rank's own in the receive buffer. */
static void give_block(struct collective *c, const void *send, int count, MPI_Datatype type) {
    bool in_place = send == MPI_IN_PLACE && c->get.blocks;
    c->give = in_place ? (struct side){c->get.buffer, c->get.count, c->get.type, 1} : (struct side){send, count, type, 1};
    c->own_block = in_place ? c->seat->rank : 0;
}

int MPI_Barrier(MPI_Comm comm) {
    struct collective c = collective(comm, BARRIER, 0);
    OFFLOAD(MPI_Barrier, c, comm);
}

int MPI_Bcast(void *buffer, int count, MPI_Datatype type, int root, MPI_Comm comm) {
    struct collective c = collective(comm, BROADCAST, root);
    c.discards = c.seat->rank == root;
    c.give = (struct side){buffer, count, type, c.discards};
    c.get = (struct side){buffer, count, type, 1};
    OFFLOAD(MPI_Bcast, c, buffer, count, type, root, comm);
}

int MPI_Scatter(const void *send, int send_count, MPI_Datatype send_type, void *receive, int count, MPI_Datatype type,
                int root, MPI_Comm comm) {
    struct collective c = collective(comm, SCATTER, root);
    c.discards = c.seat->rank == root && receive == MPI_IN_PLACE;
    c.give = (struct side){send, send_count, send_type, c.seat->rank == root ? c.seat->size : 0};
    c.get = c.discards ? (struct side){send, send_count, send_type, 1} : (struct side){receive, count, type, 1};
    OFFLOAD(MPI_Scatter, c, send, send_count, send_type, receive, count, type, root, comm);
}

int MPI_Gather(const void *send, int send_count, MPI_Datatype send_type, void *receive, int count, MPI_Datatype type,
               int root, MPI_Comm comm) {
    struct collective c = collective(comm, GATHER, root);
    c.get = (struct side){receive, count, type, c.seat->rank == root ? c.seat->size : 0};
    give_block(&c, send, send_count, send_type);
    OFFLOAD(MPI_Gather, c, send, send_count, send_type, receive, count, type, root, comm);
}

int MPI_Allgather(const void *send, int send_count, MPI_Datatype send_type, void *receive, int count, MPI_Datatype type,
                  MPI_Comm comm) {
    struct collective c = collective(comm, ALL_GATHER, 0);
    c.get = (struct side){receive, count, type, c.seat->size};
    give_block(&c, send, send_count, send_type);
    OFFLOAD(MPI_Allgather, c, send, send_count, send_type, receive, count, type, comm);
}

int MPI_Alltoall(const void *send, int send_count, MPI_Datatype send_type, void *receive, int count, MPI_Datatype type,
                 MPI_Comm comm) {
    struct collective c = collective(comm, ALL_TO_ALL, 0);
    c.get = (struct side){receive, count, type, c.seat->size};
    c.give = send == MPI_IN_PLACE ? c.get : (struct side){send, send_count, send_type, c.seat->size};
    OFFLOAD(MPI_Alltoall, c, send, send_count, send_type, receive, count, type, comm);
}

int MPI_Reduce(const void *send, void *receive, int count, MPI_Datatype type, MPI_Op op, int root, MPI_Comm comm) {
    struct collective c = reduction(comm, REDUCE, root, send, receive, count, type, op);
    OFFLOAD(MPI_Reduce, c, send, receive, count, type, op, root, comm);
}

int MPI_Allreduce(const void *send, void *receive, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
    struct collective c = reduction(comm, ALL_REDUCE, 0, send, receive, count, type, op);
    OFFLOAD(MPI_Allreduce, c, send, receive, count, type, op, comm);
}

int MPI_Reduce_scatter_block(const void *send, void *receive, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
    struct collective c = reduction(comm, REDUCE_SCATTER, 0, send, receive, count, type, op);
    OFFLOAD(MPI_Reduce_scatter_block, c, send, receive, count, type, op, comm);
}

/* The other blocking collectives, and the commonest non-blocking ones, are only counted. */
#define PASS(function, parameters, arguments)                                                                          \
    int function parameters {                                                                                          \
        static struct tally tally = {.name = #function};                                                               \
        if (is_running()) count_call(&tally, NOT_TAKEN);                                                               \
        return P##function arguments;                                                                                  \
    }

#define BLOCK(x) int x##_count, MPI_Datatype x##_type
#define BLOCKS(x) const int x##_counts[], const int x##_offsets[], MPI_Datatype x##_type
#define TYPED_BLOCKS(x) const int x##_counts[], const int x##_offsets[], const MPI_Datatype x##_types[]
#define REDUCTION const void *s, void *r, BLOCK(r), MPI_Op op

PASS(MPI_Gatherv, (const void *s, BLOCK(s), void *r, BLOCKS(r), int root, MPI_Comm comm),
     (s, s_count, s_type, r, r_counts, r_offsets, r_type, root, comm))
PASS(MPI_Scatterv, (const void *s, BLOCKS(s), void *r, BLOCK(r), int root, MPI_Comm comm),
     (s, s_counts, s_offsets, s_type, r, r_count, r_type, root, comm))
PASS(MPI_Allgatherv, (const void *s, BLOCK(s), void *r, BLOCKS(r), MPI_Comm comm),
     (s, s_count, s_type, r, r_counts, r_offsets, r_type, comm))
PASS(MPI_Alltoallv, (const void *s, BLOCKS(s), void *r, BLOCKS(r), MPI_Comm comm),
     (s, s_counts, s_offsets, s_type, r, r_counts, r_offsets, r_type, comm))
PASS(MPI_Alltoallw, (const void *s, TYPED_BLOCKS(s), void *r, TYPED_BLOCKS(r), MPI_Comm comm),
     (s, s_counts, s_offsets, s_types, r, r_counts, r_offsets, r_types, comm))
PASS(MPI_Reduce_scatter, (const void *s, void *r, const int counts[], MPI_Datatype type, MPI_Op op, MPI_Comm comm),
     (s, r, counts, type, op, comm))
PASS(MPI_Scan, (REDUCTION, MPI_Comm comm), (s, r, r_count, r_type, op, comm))
PASS(MPI_Exscan, (REDUCTION, MPI_Comm comm), (s, r, r_count, r_type, op, comm))
PASS(MPI_Ibarrier, (MPI_Comm comm, MPI_Request *request), (comm, request))
PASS(MPI_Ibcast, (void *r, BLOCK(r), int root, MPI_Comm comm, MPI_Request *request), (r, r_count, r_type, root, comm, request))
PASS(MPI_Ireduce, (REDUCTION, int root, MPI_Comm comm, MPI_Request *request), (s, r, r_count, r_type, op, root, comm, request))
PASS(MPI_Iallreduce, (REDUCTION, MPI_Comm comm, MPI_Request *request), (s, r, r_count, r_type, op, comm, request))
PASS(MPI_Iallgather, (const void *s, BLOCK(s), void *r, BLOCK(r), MPI_Comm comm, MPI_Request *request),
     (s, s_count, s_type, r, r_count, r_type, comm, request))
PASS(MPI_Ialltoall, (const void *s, BLOCK(s), void *r, BLOCK(r), MPI_Comm comm, MPI_Request *request),
     (s, s_count, s_type, r, r_count, r_type, comm, request))
