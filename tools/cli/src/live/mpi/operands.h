/* How the elements of MPI's built-in types and operators are carried on the fabric. */

#pragma once

#include <float.h>

#include "job.h"

typedef unsigned __int128 u128;

/* What becomes of an element on its way into shared memory. */
enum form {
    /* Numbers that the fabric has as they are, or bytes that are only moved. */
    PLAIN,
    /* A derived type, or one with gaps. It is packed, so types that match give the same bytes. */
    PACKED,
    /* An x87 long double, widened to binary128. */
    WIDENED,
    /* A value and an index, as one key whose order is that of MPI_MINLOC or MPI_MAXLOC. */
    KEYED,
};

/* One half of such a pair. */
struct field {
    size_t size;
    bool is_float;
};

struct operands {
    enum form form;
    enum type type;
    enum op op;
    /* Fabric elements in one of MPI's, and the bytes that they take. */
    size_t parts, size;
    struct field value, index;
};

/* The groups of types by which the MPI standard says which operators apply. */
enum family { OTHER, SIGNED, UNSIGNED, FORTRAN_INTEGER, FLOATING, LONG_DOUBLE, COMPLEX, LONG_COMPLEX, LOGICAL, BYTE };

#if LDBL_MANT_DIG == 113
typedef long double binary128;
#else
typedef __float128 binary128;
#endif

/* Open MPI defines Fortran's sized types only if its Fortran compiler had them. */
#ifdef MPI_INTEGER8
#define SIZED_INTEGERS , MPI_INTEGER1, MPI_INTEGER2, MPI_INTEGER4, MPI_INTEGER8
#else
#define SIZED_INTEGERS
#endif
#ifdef MPI_COMPLEX16
#define SIZED_REALS , MPI_REAL4, MPI_REAL8
#define SIZED_COMPLEX , MPI_COMPLEX8, MPI_COMPLEX16
#else
#define SIZED_REALS
#define SIZED_COMPLEX
#endif

static bool among(MPI_Datatype type, size_t count, const MPI_Datatype *types) {
    while (count--)
        if (types[count] == type) return true;
    return false;
}

#define AMONG(type, ...) among(type, sizeof((MPI_Datatype[]){__VA_ARGS__}) / sizeof(MPI_Datatype), (MPI_Datatype[]){__VA_ARGS__})

static enum family family_of(MPI_Datatype type) {
    if (AMONG(type, MPI_FLOAT, MPI_DOUBLE, MPI_REAL, MPI_DOUBLE_PRECISION SIZED_REALS)) return FLOATING;
    /* The standard allows no arithmetic on MPI_CHAR, but both MPIs do. */
    if (AMONG(type, MPI_CHAR, MPI_SIGNED_CHAR, MPI_SHORT, MPI_INT, MPI_LONG, MPI_LONG_LONG, MPI_INT8_T, MPI_INT16_T,
              MPI_INT32_T, MPI_INT64_T, MPI_AINT, MPI_OFFSET, MPI_COUNT))
        return type == MPI_CHAR && (char)-1 > 0 ? UNSIGNED : SIGNED;
    if (AMONG(type, MPI_UNSIGNED_CHAR, MPI_UNSIGNED_SHORT, MPI_UNSIGNED, MPI_UNSIGNED_LONG, MPI_UNSIGNED_LONG_LONG,
              MPI_UINT8_T, MPI_UINT16_T, MPI_UINT32_T, MPI_UINT64_T))
        return UNSIGNED;
    if (AMONG(type, MPI_INTEGER SIZED_INTEGERS)) return FORTRAN_INTEGER;
    if (AMONG(type, MPI_C_FLOAT_COMPLEX, MPI_C_DOUBLE_COMPLEX, MPI_CXX_FLOAT_COMPLEX, MPI_CXX_DOUBLE_COMPLEX, MPI_COMPLEX,
              MPI_DOUBLE_COMPLEX SIZED_COMPLEX))
        return COMPLEX;
    if (AMONG(type, MPI_C_LONG_DOUBLE_COMPLEX, MPI_CXX_LONG_DOUBLE_COMPLEX)) return LONG_COMPLEX;
    if (AMONG(type, MPI_C_BOOL, MPI_CXX_BOOL, MPI_LOGICAL)) return LOGICAL;
    return type == MPI_LONG_DOUBLE ? LONG_DOUBLE : type == MPI_BYTE ? BYTE : OTHER;
}

static bool is_for_reductions(MPI_Op op) { return op != MPI_OP_NULL && op != MPI_REPLACE && op != MPI_NO_OP; }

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
    const struct { MPI_Datatype type; struct field value, index; } pairs[] = {
        {MPI_SHORT_INT, {sizeof(short), false}, {4, false}}, {MPI_2INT, {4, false}, {4, false}},
        {MPI_LONG_INT, {sizeof(long), false}, {4, false}},   {MPI_FLOAT_INT, {4, true}, {4, false}},
        {MPI_DOUBLE_INT, {8, true}, {4, false}},             {MPI_LONG_DOUBLE_INT, {16, true}, {4, false}},
        {MPI_2INTEGER, {4, false}, {4, false}},              {MPI_2REAL, {4, true}, {4, true}},
        {MPI_2DOUBLE_PRECISION, {8, true}, {8, true}},
    };
    int size = 0;
    PMPI_Type_size(type, &size);
    for (size_t at = 0; at < sizeof pairs / sizeof *pairs; at++) {
        /* Fortran's may have been built with other sizes. */
        if (pairs[at].type != type || (size_t)size != pairs[at].value.size + pairs[at].index.size) continue;
        bool is_wide = size > 12;
        return (struct operands){KEYED, is_wide ? U256 : U128, op, 1, is_wide ? 32 : 16, pairs[at].value, pairs[at].index};
    }
    return (struct operands){.op = op};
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
    case FORTRAN_INTEGER: is.type = logical ? NO_TYPE : integer_type(I8, size); break;
    case FLOATING: is.type = arithmetic ? float_type(size) : NO_TYPE; break;
    case LONG_DOUBLE: is.type = arithmetic ? F128 : NO_TYPE, is.form = WIDENED, is.size = 16; break;
    case COMPLEX: is.type = is.op == SUM ? float_type(size / 2) : NO_TYPE, is.parts = 2; break;
    case LONG_COMPLEX: is.type = is.op == SUM ? F128 : NO_TYPE, is.form = WIDENED, is.parts = 2, is.size = 32; break;
    case LOGICAL: is.type = logical ? integer_type(U8, size) : NO_TYPE; break;
    case BYTE: is.type = arithmetic || logical ? NO_TYPE : U8; break;
    default: break;
    }
    return is;
}

static u128 sign_of(struct field field) { return (u128)1 << (8 * field.size - 1); }

/* Flips bits so that unsigned order is the field's order, or flips them back. */
static u128 flip(struct field field, u128 bits, bool back) {
    u128 sign = sign_of(field);
    bool is_negative_float = field.is_float && ((bits & sign) != 0) != back;
    return bits ^ (is_negative_float ? sign | (sign - 1) : sign);
}

/* Both operators prefer the lower index, so under MAX its order is reversed. */
static u128 reversal(const struct operands *is) { return is->op == MAX ? 2 * sign_of(is->index) - 1 : 0; }

/* A pair's index lies this far in, and the next pair twice as far. */
static size_t index_at(const struct operands *is) { return is->value.size < 4 ? 4 : is->value.size; }

/* The value is a key's upper half. */
static void key_of(const struct operands *is, const char *pair, char *key) {
    u128 value = 0, index = 0;
    if (is->value.size < 16) memcpy(&value, pair, is->value.size);
    else memcpy(&value, &(binary128){*(const long double *)pair}, 16);
    memcpy(&index, pair + index_at(is), is->index.size);
    /* The two zeros are equal, so the index must decide between them. The sign rides below it. */
    bool is_minus_zero = is->value.is_float && value == sign_of(is->value);
    value = flip(is->value, is_minus_zero ? 0 : value, false);
    index = (flip(is->index, index, false) ^ reversal(is)) << 1 | is_minus_zero;
    memcpy(key, &index, is->size / 2);
    memcpy(key + is->size / 2, &value, is->size / 2);
}

static void pair_of(const struct operands *is, const char *key, char *pair) {
    union { u128 bits; binary128 number; } value = {0};
    u128 index = 0;
    memcpy(&index, key, is->size / 2);
    memcpy(&value, key + is->size / 2, is->size / 2);
    value.bits = flip(is->value, value.bits, true) | (index & 1 ? sign_of(is->value) : 0);
    index = flip(is->index, index >> 1 ^ reversal(is), true);
    if (is->value.size < 16) memcpy(pair, &value, is->value.size);
    else *(long double *)pair = value.number;
    memcpy(pair + index_at(is), &index, is->index.size);
}

static bool is_named(MPI_Datatype type) {
    int combiner;
#if MPI_VERSION >= 4
    /* The plain form refuses a type from a large-count constructor. */
    MPI_Count integers, addresses, counts, types;
    PMPI_Type_get_envelope_c(type, &integers, &addresses, &counts, &types, &combiner);
#else
    int integers, addresses, types;
    PMPI_Type_get_envelope(type, &integers, &addresses, &types, &combiner);
#endif
    return combiner == MPI_COMBINER_NAMED;
}

/* For a collective that only moves its elements. */
static struct operands bytes_in(MPI_Datatype type, MPI_Aint extent) {
    MPI_Count size = 0;
    PMPI_Type_size_x(type, &size);
    return (struct operands){is_named(type) && extent == size ? PLAIN : PACKED, U8, SUM, .parts = size, .size = size};
}

static bool is_committed(MPI_Datatype type) {
    char nothing = 0;
    return PMPI_Pack(&nothing, 0, type, &nothing, 0, &(int){0}, job.quiet) == MPI_SUCCESS;
}

/* Packs a program's buffer into `len` bytes, or unpacks those into it. */
static int repack(bool unpacks, void *buffer, int count, MPI_Datatype type, void *packed, int len) {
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
    int error = unpacks ? PMPI_Unpack(packed, len, &position, buffer, count, type, job.quiet)
                        : PMPI_Pack(buffer, count, type, packed, len, &position, job.quiet);
    if (moved != MPI_DATATYPE_NULL) PMPI_Type_free(&moved);
    return error;
}

/* Puts `count` of MPI's elements into shared memory. */
static int load(const struct operands *is, char *from, size_t count, MPI_Datatype type, void *to) {
    if (count == 0) return MPI_SUCCESS;
    if (is->form == PACKED) return repack(false, from, count, type, to, count * is->size);
    if (is->form == KEYED)
        for (size_t i = 0; i < count; i++) key_of(is, from + 2 * index_at(is) * i, (char *)to + is->size * i);
    else if (is->form == WIDENED)
        for (size_t i = 0; i < count * is->parts; i++) ((binary128 *)to)[i] = ((const long double *)from)[i];
    else
        memcpy(to, from, count * is->size);
    return MPI_SUCCESS;
}

/* Takes `count` of MPI's elements out of shared memory. */
static int store(const struct operands *is, void *from, size_t count, MPI_Datatype type, char *to) {
    if (count == 0) return MPI_SUCCESS;
    if (is->form == PACKED) return repack(true, to, count, type, from, count * is->size);
    if (is->form == KEYED)
        for (size_t i = 0; i < count; i++) pair_of(is, (const char *)from + is->size * i, to + 2 * index_at(is) * i);
    else if (is->form == WIDENED)
        for (size_t i = 0; i < count * is->parts; i++) ((long double *)to)[i] = ((const binary128 *)from)[i];
    else
        memcpy(to, from, count * is->size);
    return MPI_SUCCESS;
}
