/* The arguments of MPI's collectives in one form, and whether the fabric can take them. */

#pragma once

#include <sys/syscall.h>

#include "communicator.h"
#include "operands.h"

/* The most that one rank gives, or gets, in one collective. MPI_Pack counts in an int. */
#define MAX_BYTES ((size_t)INT32_MAX)

/* What a rank gives, or what it gets: blocks of elements in a buffer. */
struct side {
    const void *buffer;
    MPI_Datatype type;
    /* Each block has `count` elements, unless it is uneven. Without offsets, blocks lie back to back. */
    MPI_Count count;
    bool is_uneven;
    const void *counts, *offsets;
    /* Whether those arrays hold MPI_Count and MPI_Aint, and not int. */
    bool is_large;
    /* In MPI_Alltoallw, for each block. */
    const MPI_Datatype *types;
    /* The blocks that this rank uses. A side with none is never looked at. */
    int first, blocks;
    /* These are found by `describe`. */
    struct operands is;
    MPI_Aint extent;
    size_t bytes;
};

/* A collective as this rank sees it. */
struct collective {
    MPI_Comm comm;
    /* NULL if the communicator has no id. */
    struct membership *member;
    int rank, size;
    enum kind kind;
    int root;
    struct side give, get;
    bool is_in_place;
    /* Whether the members' counts may differ. */
    bool is_uneven;
    /* A root that has its block already gets it from the fabric, and leaves it there. */
    bool discards;
    bool reduces;
    MPI_Op op;
};

static MPI_Count count_of(const struct side *side, int block) {
    if (!side->is_uneven) return side->count;
    return side->is_large ? ((const MPI_Count *)side->counts)[block] : ((const int *)side->counts)[block];
}

/* A side without offsets is only asked for the first of its blocks, or has even ones. */
static char *block_at(const struct side *side, int block) {
    MPI_Aint offset = !side->offsets ? block * side->count
                      : side->is_large ? ((const MPI_Aint *)side->offsets)[block] : ((const int *)side->offsets)[block];
    return (char *)side->buffer + offset * side->extent;
}

/* Only the root knows all the counts of these, and of an all-to-all no rank does. */
static bool goes_by_messages(const struct collective *c) { return c->is_uneven && c->kind != ALL_GATHER && !c->reduces; }

/* The kernel reads the new mask before it finds the request to be nonsense, so this only asks whether it can. */
static bool is_readable(const char *address) {
    return syscall(SYS_rt_sigprocmask, -1, (uintptr_t)address & ~(uintptr_t)7, NULL, 8) < 0 && errno != EFAULT;
}

/* Whether the first block with anything in it is where the processor can reach it. */
static bool is_on_host(const struct side *side) {
    MPI_Aint lower = 0, extent;
    int block = side->first;
    if (side->bytes == 0) return true;
    while (side->offsets && count_of(side, block) == 0) block++;
    if (side->is.form == PACKED) PMPI_Type_get_true_extent(side->type, &lower, &extent);
    return is_readable(block_at(side, block) + lower);
}

/* Says whether the side is valid. */
static bool describe(const struct collective *c, struct side *side) {
    MPI_Aint lower;
    if (side->blocks == 0) return true;
    if (side->type == MPI_DATATYPE_NULL || side->buffer == MPI_IN_PLACE) return false;
    if (side->is_uneven && (!side->counts || (!side->offsets && !c->reduces))) return false;
    if (PMPI_Type_get_extent(side->type, &lower, &side->extent) != MPI_SUCCESS) return false;
    side->is = c->reduces ? operands_of(side->type, c->op) : bytes_in(side->type, side->extent);
    for (int block = side->first, end = block + (side->is_uneven ? side->blocks : 1); block < end; block++) {
        if (count_of(side, block) < 0) return false;
        u128 bytes = side->bytes + (u128)count_of(side, block) * side->is.size * (side->is_uneven ? 1 : side->blocks);
        side->bytes = bytes > SIZE_MAX ? SIZE_MAX : bytes;
    }
    if (side->is.form == PACKED) return is_committed(side->type);
    return side->buffer || side->bytes == 0;
}

/* Each MPI rejects its own cases of one buffer given twice, and runs the rest. */
static bool is_aliased(const struct collective *c) {
    const struct side *give = &c->give, *get = &c->get;
    if (c->is_in_place || c->discards || !give->bytes || !get->bytes) return false;
#ifdef OPEN_MPI
    return give->buffer == get->buffer && (c->kind == REDUCE || (c->kind == ALL_REDUCE && give->count > 1));
#else
    if (c->reduces || c->kind == ALL_TO_ALL) return give->buffer == get->buffer && give->buffer != MPI_BOTTOM && give->type == get->type;
    int given = c->kind == SCATTER ? c->rank : 0, got = c->kind == SCATTER ? 0 : c->rank;
    return give->type == get->type && count_of(give, given) == count_of(get, got) && block_at(give, given) == block_at(get, got);
#endif
}

/* The bytes of this rank's own block. */
static size_t own_bytes(const struct collective *c, const struct side *side) {
    return count_of(side, side->blocks > 1 ? c->rank : side->first) * side->is.size;
}

static enum route choose(struct collective *c) {
    if (c->kind == BARRIER) return FABRIC;
    if (c->root < 0 || c->root >= c->size || (c->reduces && !is_for_reductions(c->op))) return INVALID;
    if (!describe(c, &c->give) || !describe(c, &c->get) || is_aliased(c)) return INVALID;
    const struct side *side = c->give.blocks ? &c->give : &c->get;
    if (side->is.op == NO_OP) return USER_OP;
    if (side->is.type == NO_TYPE) return TYPE;
    if (c->give.bytes > MAX_BYTES || c->get.bytes > MAX_BYTES) return TOO_LONG;
    /* The others can tell when their root has too much. */
    if (!c->is_uneven && (c->kind == GATHER || c->kind == SCATTER) && own_bytes(c, side) > MAX_BYTES / c->size) return TOO_LONG;
    if (c->give.blocks && c->get.blocks && own_bytes(c, &c->give) != own_bytes(c, &c->get)) return UNEQUAL_BLOCKS;
    return is_on_host(&c->give) && is_on_host(&c->get) ? FABRIC : DEVICE;
}

static struct collective collective(MPI_Comm comm, enum kind kind, int root) {
    struct membership *member = membership_of(comm);
    return (struct collective){comm, member, member ? member->rank : 0, member ? member->size : 0, kind, .root = root};
}

static struct side blocks(struct side side, int first, int count) {
    side.first = first, side.blocks = count;
    return side;
}

/* `shape` has the type, and the count or the counts. */
static struct collective reduction(enum kind kind, const void *send, void *receive, struct side shape, MPI_Op op, int root,
                                   MPI_Comm comm) {
    struct collective c = collective(comm, kind, root);
    bool gets = kind != REDUCE || c.rank == root;
    c.reduces = true, c.op = op, c.is_uneven = shape.is_uneven, c.is_in_place = send == MPI_IN_PLACE && gets;
    c.give = blocks(shape, 0, kind == REDUCE_SCATTER ? c.size : 1);
    c.get = blocks(shape, shape.is_uneven ? c.rank : 0, gets);
    c.give.buffer = c.is_in_place ? receive : send, c.get.buffer = receive;
    return c;
}

static struct collective broadcast(struct side side, int root, MPI_Comm comm) {
    struct collective c = collective(comm, BROADCAST, root);
    c.discards = c.rank == root;
    c.give = blocks(side, 0, c.discards);
    c.get = blocks(side, 0, 1);
    return c;
}

static struct collective scatter(struct side send, struct side receive, int root, MPI_Comm comm) {
    struct collective c = collective(comm, SCATTER, root);
    c.is_uneven = send.is_uneven, c.discards = c.rank == root && receive.buffer == MPI_IN_PLACE;
    c.give = blocks(send, 0, c.rank == root ? c.size : 0);
    c.get = c.discards ? blocks(send, c.rank, 1) : blocks(receive, 0, 1);
    return c;
}

/* Or an all-gather. In place, a rank gives its own block of the receive buffer. */
static struct collective gather(enum kind kind, struct side send, struct side receive, int root, MPI_Comm comm) {
    struct collective c = collective(comm, kind, root);
    c.get = blocks(receive, 0, kind == ALL_GATHER || c.rank == root ? c.size : 0);
    c.is_uneven = receive.is_uneven, c.is_in_place = send.buffer == MPI_IN_PLACE && c.get.blocks;
    c.give = c.is_in_place ? blocks(receive, c.rank, 1) : blocks(send, 0, 1);
    return c;
}

static struct collective all_to_all(struct side send, struct side receive, MPI_Comm comm) {
    struct collective c = collective(comm, ALL_TO_ALL, 0);
    c.is_uneven = receive.is_uneven, c.is_in_place = send.buffer == MPI_IN_PLACE;
    c.get = blocks(receive, 0, c.size);
    c.give = c.is_in_place ? c.get : blocks(send, 0, c.size);
    return c;
}
