/* Turns a call of an MPI collective into an operation on the fabric. */

#pragma once

#include "group.h"
#include "operands.h"

/* One side of a collective at this rank: blocks of `count` elements of `type`. */
struct side {
    const void *buffer;
    MPI_Count count;
    MPI_Datatype type;
    size_t blocks;
};

/* A collective as this rank sees it. A side that this rank does not have has no blocks, and is never looked at. */
struct collective {
    MPI_Comm comm;
    /* NULL if the communicator has no id. */
    struct membership *member;
    int rank, size;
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

/* The choice rests only on what the standard makes equal at all ranks: the number of bytes, and a reduction's type and
 * operator. */
static enum route choose(struct collective *c) {
    if (c->kind == BARRIER) return FABRIC;
    if (c->root < 0 || c->root >= c->size || (c->reduces && c->op == MPI_OP_NULL)) return INVALID;
    if (!describe(c, &c->give, &c->giving) || !describe(c, &c->get, &c->getting)) return INVALID;
    const struct operands *is = c->give.blocks ? &c->giving : &c->getting;
    size_t block = block_bytes(c->give.blocks ? &c->give : &c->get, is);
    if (c->get.blocks && block != block_bytes(&c->get, &c->getting)) return UNEQUAL_BLOCKS;
    if (is->op == NO_OP) return USER_OP;
    if (is->type == NO_TYPE) return TYPE;
    /* The limit is on the rank that has the most, so that the others choose as it does. */
    bool is_one_block = c->kind == BROADCAST || c->kind == REDUCE || c->kind == ALL_REDUCE;
    return block > MAX_BYTES / (is_one_block ? 1 : c->size) ? TOO_LONG : FABRIC;
}

static const void *block_at(const struct side *side, size_t block) {
    MPI_Aint lower, extent = 0;
    if (block > 0) PMPI_Type_get_extent(side->type, &lower, &extent);
    return (const char *)side->buffer + (MPI_Aint)block * side->count * extent;
}

/* After a failure the members may be in different calls, so the communicator's later ones fail too. */
static int report_failure(const struct collective *c, const char *name, const char *why) {
    fprintf(stderr, "genz: %s failed at rank %d: %s\n", name, job.rank, why);
    c->member->entry->has_failed = true;
    PMPI_Comm_call_errhandler(c->comm, MPI_ERR_OTHER);
    return MPI_ERR_OTHER;
}

static int run(const struct collective *c, const char *name) {
    struct attachment *at = c->member->at;
    const struct side *side = c->give.blocks ? &c->give : &c->get;
    const struct operands *is = c->give.blocks ? &c->giving : &c->getting;
    size_t given = c->give.blocks * c->give.count, got = c->get.blocks * c->get.count;
    struct post post = {
        .verb = CALL_POST,
        .group = c->member->group,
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
    if (error != MPI_SUCCESS) return report_failure(c, name, "its buffer cannot be packed");
    at->is_brief = post.input_len + post.output_len <= BRIEF_BYTES;
    if (!call(at, &post, sizeof post, REPLY_COMPLETED) || !await_members(c->member)) return report_failure(c, name, at->error);
    return store(&c->getting, output_of(at, &post), c->discards ? 0 : got, c->get.type, (void *)c->get.buffer, c->comm);
}

/* Runs the collective and sets `error`, unless the route that it gives is to the real MPI. */
static enum route offload(struct collective c, const char *name, int *error) {
    struct membership *member = c.member;
    if (!member && (!is_running() || c.comm == MPI_COMM_NULL)) return INVALID;
    if (!member) return job.fallback;
    if (is_inter(member)) return INTERCOMMUNICATOR;
    if (member->entry->route != FABRIC) return member->entry->route;

    enum route route = choose(&c);
    agree(member, route);
    if (route != FABRIC) return route;
    if (member->entry->has_failed) *error = report_failure(&c, name, "a collective on this communicator has failed at some rank");
    else if (!member->at && !join(member, c.comm)) *error = report_failure(&c, name, member->at->error);
    else if (member->entry->route != FABRIC) return member->entry->route;
    else *error = run(&c, name);
    return FABRIC;
}

static struct collective collective(MPI_Comm comm, enum kind kind, int root) {
    struct membership *member = membership_of(comm);
    return (struct collective){comm, member, member ? member->rank : 0, member ? member->size : 0, kind, .root = root};
}

static struct collective reduction(MPI_Comm comm, enum kind kind, int root, const void *send, void *receive,
                                   MPI_Count count, MPI_Datatype type, MPI_Op op) {
    struct collective c = collective(comm, kind, root);
    bool gets = kind != REDUCE || c.rank == root;
    c.reduces = true;
    c.op = op;
    c.give = (struct side){send == MPI_IN_PLACE && gets ? receive : send, count, type, kind == REDUCE_SCATTER ? c.size : 1};
    c.get = (struct side){receive, count, type, gets};
    return c;
}

static struct side blocks(struct side side, size_t blocks) {
    side.blocks = blocks;
    return side;
}

/* Gives one block, which in place is this rank's own in the receive buffer. */
static void give_block(struct collective *c, struct side send) {
    bool in_place = send.buffer == MPI_IN_PLACE && c->get.blocks;
    c->give = blocks(in_place ? c->get : send, 1);
    c->own_block = in_place ? c->rank : 0;
}

static struct collective broadcast(void *buffer, MPI_Count count, MPI_Datatype type, int root, MPI_Comm comm) {
    struct collective c = collective(comm, BROADCAST, root);
    c.discards = c.rank == root;
    c.give = (struct side){buffer, count, type, c.discards};
    c.get = (struct side){buffer, count, type, 1};
    return c;
}

static struct collective scatter(struct side send, struct side receive, int root, MPI_Comm comm) {
    struct collective c = collective(comm, SCATTER, root);
    c.discards = c.rank == root && receive.buffer == MPI_IN_PLACE;
    c.give = blocks(send, c.rank == root ? c.size : 0);
    c.get = blocks(c.discards ? send : receive, 1);
    return c;
}

static struct collective gather(struct side send, struct side receive, int root, MPI_Comm comm) {
    struct collective c = collective(comm, GATHER, root);
    c.get = blocks(receive, c.rank == root ? c.size : 0);
    give_block(&c, send);
    return c;
}

static struct collective all_gather(struct side send, struct side receive, MPI_Comm comm) {
    struct collective c = collective(comm, ALL_GATHER, 0);
    c.get = blocks(receive, c.size);
    give_block(&c, send);
    return c;
}

static struct collective all_to_all(struct side send, struct side receive, MPI_Comm comm) {
    struct collective c = collective(comm, ALL_TO_ALL, 0);
    c.get = blocks(receive, c.size);
    c.give = send.buffer == MPI_IN_PLACE ? c.get : blocks(send, c.size);
    return c;
}
