/* How the elements of MPI's built-in types and operators are carried on the fabric. */

#pragma once

#include <float.h>
#include <mpi.h>

#include "attach.h"

typedef unsigned __int128 u128;

/* What becomes of an element on its way into shared memory. */
enum form {
    /* Bytes that are only moved. A derived type is packed, so types that match give the same bytes. */
    PACKED,
    /* Numbers that the fabric has as they are. */
    PLAIN,
    /* An x87 long double, widened to binary128. */
    WIDENED,
    /* A value and an index, as one 128-bit key whose order is that of MPI_MINLOC or MPI_MAXLOC. */
    KEYED,
};

struct operands {
    enum form form;
    enum type type;
    enum op op;
    /* Fabric elements in one of MPI's, and the bytes that they take. */
    size_t parts, size;
    /* The value in a pair: its type and size, and where its index lies. */
    enum type value;
    size_t value_size, index_at;
};

/* The groups of types by which the MPI standard says which operators apply. */
enum family { OTHER, SIGNED, UNSIGNED, FLOATING, LONG_DOUBLE, COMPLEX, LOGICAL, BYTE };

static bool among(MPI_Datatype type, size_t count, const MPI_Datatype *types) {
    while (count--)
        if (types[count] == type) return true;
    return false;
}

#define AMONG(type, ...) among(type, sizeof((MPI_Datatype[]){__VA_ARGS__}) / sizeof(MPI_Datatype), (MPI_Datatype[]){__VA_ARGS__})

static enum family family_of(MPI_Datatype type) {
    if (AMONG(type, MPI_FLOAT, MPI_DOUBLE, MPI_REAL, MPI_DOUBLE_PRECISION, MPI_REAL4, MPI_REAL8)) return FLOATING;
    if (AMONG(type, MPI_SIGNED_CHAR, MPI_SHORT, MPI_INT, MPI_LONG, MPI_LONG_LONG, MPI_INT8_T, MPI_INT16_T, MPI_INT32_T,
              MPI_INT64_T, MPI_AINT, MPI_OFFSET, MPI_COUNT, MPI_INTEGER, MPI_INTEGER1, MPI_INTEGER2, MPI_INTEGER4,
              MPI_INTEGER8))
        return SIGNED;
    if (AMONG(type, MPI_UNSIGNED_CHAR, MPI_UNSIGNED_SHORT, MPI_UNSIGNED, MPI_UNSIGNED_LONG, MPI_UNSIGNED_LONG_LONG,
              MPI_UINT8_T, MPI_UINT16_T, MPI_UINT32_T, MPI_UINT64_T))
        return UNSIGNED;
    if (AMONG(type, MPI_C_FLOAT_COMPLEX, MPI_C_DOUBLE_COMPLEX, MPI_CXX_FLOAT_COMPLEX, MPI_CXX_DOUBLE_COMPLEX, MPI_COMPLEX,
              MPI_DOUBLE_COMPLEX))
        return COMPLEX;
    if (AMONG(type, MPI_C_BOOL, MPI_CXX_BOOL)) return LOGICAL;
    return type == MPI_LONG_DOUBLE ? LONG_DOUBLE : type == MPI_BYTE ? BYTE : OTHER;
}

static enum op op_of(MPI_Op op) {
    const MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BAND, MPI_BOR, MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR};
    for (size_t index = 0; index < sizeof ops / sizeof *ops; index++)
        if (ops[index] == op) return SUM + index;
    return NO_OP;
}

/* `first` is the one-byte type of a run of types that double in size. */
static enum type integer_type(enum type first, size_t size) {
    return size == 1 || size == 2 || size == 4 || size == 8 ? first + __builtin_ctz(size) : NO_TYPE;
}

static enum type float_type(size_t size) { return size == 4 ? F32 : size == 8 ? F64 : NO_TYPE; }

static struct operands keyed(MPI_Datatype type, enum op op) {
    enum type value = type == MPI_FLOAT_INT ? F32 : type == MPI_DOUBLE_INT ? F64 : I8;
    size_t size = type == MPI_SHORT_INT ? sizeof(short) : type == MPI_LONG_INT ? sizeof(long) : value == F64 ? 8 : 4;
    bool is_pair = value != I8 || AMONG(type, MPI_SHORT_INT, MPI_2INT, MPI_LONG_INT);
    return (struct operands){KEYED, is_pair ? U128 : NO_TYPE, op, 1, sizeof(u128), value, size, size < 4 ? 4 : size};
}

/* The type is NO_TYPE where the fabric has no such reduction, or the standard allows none. */
static struct operands operands_of(MPI_Datatype type, MPI_Op mpi_op) {
    if (mpi_op == MPI_MINLOC || mpi_op == MPI_MAXLOC) return keyed(type, mpi_op == MPI_MINLOC ? MIN : MAX);
    int size = 0;
    PMPI_Type_size(type, &size);
    struct operands is = {.form = PLAIN, .op = op_of(mpi_op), .parts = 1, .size = size};
    bool arithmetic = is.op <= MAX, logical = is.op >= LAND;
    switch (family_of(type)) {
    case SIGNED: is.type = integer_type(I8, size); break;
    case UNSIGNED: is.type = integer_type(U8, size); break;
    case FLOATING: is.type = arithmetic ? float_type(size) : NO_TYPE; break;
    case COMPLEX: is.type = is.op == SUM ? float_type(size / 2) : NO_TYPE, is.parts = 2; break;
    case LOGICAL: is.type = logical ? integer_type(U8, size) : NO_TYPE; break;
    case BYTE: is.type = arithmetic || logical ? NO_TYPE : U8; break;
#if LDBL_MANT_DIG == 113
    case LONG_DOUBLE: is.type = arithmetic ? F128 : NO_TYPE; break;
#elif defined __SIZEOF_FLOAT128__
    case LONG_DOUBLE: is.type = arithmetic ? F128 : NO_TYPE, is.form = WIDENED, is.size = 16; break;
#endif
    default: break;
    }
    return is;
}

/* Flips bits so that unsigned order is the value's order, or flips them back. */
static uint64_t flip(const struct operands *is, uint64_t bits, bool back) {
    uint64_t sign = (uint64_t)1 << (8 * is->value_size - 1);
    bool negative_float = is->value != I8 && ((bits & sign) != 0) != back;
    return bits ^ (negative_float ? sign | (sign - 1) : sign);
}

/* Both operators prefer the lower index, so under MAX its order is reversed. */
static uint32_t flip_index(const struct operands *is, uint32_t index) {
    return index ^ (is->op == MIN ? 0x80000000u : 0x7fffffffu);
}

static u128 key_of(const struct operands *is, const unsigned char *pair) {
    uint64_t bits = 0;
    uint32_t index;
    memcpy(&bits, pair, is->value_size);
    memcpy(&index, pair + is->index_at, sizeof index);
    /* The two zeros are equal, so the index must decide between them. The sign rides below it. */
    bool minus_zero = is->value != I8 && bits == (uint64_t)1 << (8 * is->value_size - 1);
    return (u128)flip(is, minus_zero ? 0 : bits, false) << 64 | (uint64_t)flip_index(is, index) << 32 | minus_zero;
}

static void pair_of(const struct operands *is, u128 key, unsigned char *pair) {
    uint64_t bits = flip(is, key >> 64, true) | (uint64_t)(key & 1) << (8 * is->value_size - 1);
    uint32_t index = flip_index(is, key >> 32);
    memcpy(pair, &bits, is->value_size);
    memcpy(pair + is->index_at, &index, sizeof index);
}

static bool is_contiguous(MPI_Datatype type, size_t size) {
    int combiner;
    MPI_Aint lower, extent;
#if MPI_VERSION >= 4
    /* The plain form refuses a type from a large-count constructor. */
    MPI_Count integers, addresses, counts, types;
    PMPI_Type_get_envelope_c(type, &integers, &addresses, &counts, &types, &combiner);
#else
    int integers, addresses, types;
    PMPI_Type_get_envelope(type, &integers, &addresses, &types, &combiner);
#endif
    PMPI_Type_get_extent(type, &lower, &extent);
    return combiner == MPI_COMBINER_NAMED && (size_t)extent == size;
}

/* Packs a program's buffer into `len` bytes, or unpacks those into it. */
static int repack(bool unpacks, void *buffer, int count, MPI_Datatype type, void *packed, int len, MPI_Comm comm) {
    static char anchor;
    MPI_Datatype moved = MPI_DATATYPE_NULL;
    int position = 0;
    if (buffer == MPI_BOTTOM) {
        /* MPICH takes MPI_BOTTOM for a null pointer here, so the addresses are counted from somewhere else. */
        MPI_Aint back;
        PMPI_Get_address(&anchor, &back);
        back = -back;
        PMPI_Type_create_hindexed(1, &count, &back, type, &moved);
        PMPI_Type_commit(&moved);
        buffer = &anchor, count = 1, type = moved;
    }
    int error = unpacks ? PMPI_Unpack(packed, len, &position, buffer, count, type, comm)
                        : PMPI_Pack(buffer, count, type, packed, len, &position, comm);
    if (moved != MPI_DATATYPE_NULL) PMPI_Type_free(&moved);
    return error;
}

/* Puts `count` of MPI's elements into shared memory. */
static int load(const struct operands *is, const void *from, size_t count, MPI_Datatype type, void *to, MPI_Comm comm) {
    if (count * is->size == 0) return MPI_SUCCESS;
    if (is->form == PACKED && !is_contiguous(type, is->size))
        return repack(false, (void *)from, count, type, to, count * is->size, comm);
    if (is->form == KEYED)
        for (size_t i = 0; i < count; i++) ((u128 *)to)[i] = key_of(is, (const unsigned char *)from + 2 * is->index_at * i);
#ifdef __SIZEOF_FLOAT128__
    else if (is->form == WIDENED)
        for (size_t i = 0; i < count; i++) ((__float128 *)to)[i] = ((const long double *)from)[i];
#endif
    else
        memcpy(to, from, count * is->size);
    return MPI_SUCCESS;
}

/* Takes `count` of MPI's elements out of shared memory. */
static int store(const struct operands *is, const void *from, size_t count, MPI_Datatype type, void *to, MPI_Comm comm) {
    if (count * is->size == 0) return MPI_SUCCESS;
    if (is->form == PACKED && !is_contiguous(type, is->size))
        return repack(true, to, count, type, (void *)from, count * is->size, comm);
    if (is->form == KEYED)
        for (size_t i = 0; i < count; i++) pair_of(is, ((const u128 *)from)[i], (unsigned char *)to + 2 * is->index_at * i);
#ifdef __SIZEOF_FLOAT128__
    else if (is->form == WIDENED)
        for (size_t i = 0; i < count; i++) ((long double *)to)[i] = ((const __float128 *)from)[i];
#endif
    else
        memcpy(to, from, count * is->size);
    return MPI_SUCCESS;
}
