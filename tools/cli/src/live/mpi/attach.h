/* A client of the attach protocol, version 1 (docs/programs.md), with one operation open at a time. */

#pragma once

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "records and elements are little-endian, and this host is not"
#endif

enum { VERSION = 1 };
enum { CALL_HELLO = 0, CALL_JOIN = 1, CALL_POST = 3 };
enum { REPLY_WELCOME = 0, REPLY_FAILED = 1, REPLY_JOINED = 2, REPLY_COMPLETED = 3 };
enum { FAILED_TIMEOUT = 2 };

/* The codes of docs/wire.md. */
enum kind { BARRIER, BROADCAST, SCATTER, GATHER, ALL_GATHER, REDUCE, ALL_REDUCE, REDUCE_SCATTER = 9, ALL_TO_ALL, KINDS };
enum type { NO_TYPE, U8, U16, U32, U64, U128, I8 = 7, I16, I32, I64, F32 = 15, F64, F128 };
enum op { NO_OP, SUM, PRODUCT, MIN, MAX, AND, OR, XOR, LAND, LOR, LXOR };

/* The most that one rank gives, or gets, in one collective. Shared memory takes room only where it is touched. */
#define MAX_BYTES ((size_t)INT32_MAX)
#define SHARED_BYTES (2 * (MAX_BYTES + 1))

enum { MAX_RECORD_WORDS = 8192 };

/* Each attachment takes one of the program's descriptors, of which it often has only 1,024. */
enum { MAX_ATTACHMENTS = 256 };
static atomic_int attachments;

/* A wake-up costs more than a collective of up to BRIEF_BYTES, so its reply is first awaited by giving way. */
enum { BRIEF_BYTES = 8192, LOOKS = 16 };

struct post {
    uint64_t verb, token, group, offset, input_len, output_len, flags;
    uint64_t kind, type, op, root, count, algorithm, tiles, transfer, skew, trigger, activate, quorum, grace_ns;
    uint64_t filter, reference[4];
};

struct attachment {
    int socket;
    unsigned char *memory;
    /* Called again and again while a reply is awaited. It gives false to stop waiting. */
    bool (*idle)(void *context, unsigned times);
    void *context;
    /* Whether the next reply is expected soon. */
    bool is_brief;
    uint64_t reply[MAX_RECORD_WORDS];
    char error[512];
};

static bool fail(struct attachment *at, const char *doing) {
    snprintf(at->error, sizeof at->error, "cannot %s: %s", doing, strerror(errno));
    return false;
}

static bool await_reply(struct attachment *at, uint64_t expected) {
    ssize_t len = -1;
    for (unsigned looks = at->is_brief ? LOOKS : 0; looks > 0 && len < 0; looks--) {
        sched_yield();
        len = recv(at->socket, at->reply, sizeof at->reply, MSG_DONTWAIT);
    }
    at->is_brief = false;
    for (unsigned times = 0; len < 0 && (len = recv(at->socket, at->reply, sizeof at->reply, 0)) < 0; times++) {
        if (errno != EAGAIN && errno != EINTR) return fail(at, "hear from the endpoint");
        if (at->idle(at->context, times)) continue;
        snprintf(at->error, sizeof at->error, "another rank has given it up");
        return false;
    }
    if (len >= 16 && at->reply[0] == expected) return true;
    /* A failure has five words, then the missing ranks, then its text. */
    size_t words = (size_t)len / 8;
    if (words >= 5 && at->reply[0] == REPLY_FAILED && at->reply[4] <= words - 5) {
        const uint64_t *text = at->reply + 5 + at->reply[4];
        snprintf(at->error, sizeof at->error, "%.*s", (int)(len - 8 * (text - at->reply)), (const char *)text);
    } else {
        snprintf(at->error, sizeof at->error, "this rank's endpoint has gone");
    }
    return false;
}

static bool call(struct attachment *at, const void *record, size_t len, uint64_t expected) {
    while (send(at->socket, record, len, MSG_NOSIGNAL) < 0)
        if (errno != EINTR) return fail(at, "reach the endpoint");
    return await_reply(at, expected);
}

static bool say_hello(struct attachment *at, int memory) {
    uint64_t hello[] = {CALL_HELLO, 0, VERSION};
    struct iovec part = {hello, sizeof hello};
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof memory)];
    } rights = {.header = {.cmsg_len = CMSG_LEN(sizeof memory), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&rights.header), &memory, sizeof memory);
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    return sendmsg(at->socket, &message, MSG_NOSIGNAL) < 0 ? fail(at, "greet the endpoint") : await_reply(at, REPLY_WELCOME);
}

static bool share_memory(struct attachment *at) {
    int file = memfd_create("genz", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    bool made = file >= 0 && ftruncate(file, SHARED_BYTES) == 0 && fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK) == 0;
    void *memory = made ? mmap(NULL, SHARED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
    if (memory != MAP_FAILED) {
        at->memory = memory;
        /* A core dump would read, and so allocate, all of it. */
        madvise(memory, SHARED_BYTES, MADV_DONTDUMP);
    }
    bool shared = at->memory ? say_hello(at, file) : fail(at, "make shared memory");
    if (file >= 0) close(file);
    return shared;
}

/* Whether or not this succeeds, `detach` undoes it. */
static bool attach(struct attachment *at, const char *folder, int rank) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/rank-%d", folder, rank);
    /* The kernel rounds this up to its tick, and needs no precise timer for a reply that comes sooner. */
    struct timeval patience = {.tv_usec = 1000};
    if (attachments >= MAX_ATTACHMENTS) {
        snprintf(at->error, sizeof at->error, "it already has %d communicators on the fabric", MAX_ATTACHMENTS);
        return false;
    }
    at->socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    attachments += at->socket >= 0;
    if (at->socket < 0 || connect(at->socket, (struct sockaddr *)&address, sizeof address) < 0 ||
        setsockopt(at->socket, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) < 0)
        return fail(at, "attach to an endpoint");
    return share_memory(at);
}

/* Closing the socket also releases the group. */
static void detach(struct attachment *at) {
    attachments -= at->socket >= 0;
    if (at->socket >= 0) close(at->socket);
    if (at->memory) munmap(at->memory, SHARED_BYTES);
    at->socket = -1;
    at->memory = NULL;
}

static unsigned char *output_of(const struct attachment *at, const struct post *post) {
    return at->memory + (post->input_len + 63) / 64 * 64;
}
