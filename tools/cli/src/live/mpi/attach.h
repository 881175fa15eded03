/* A client of the attach protocol, version 1 (docs/programs.md). A process has one attachment, which its threads share. */

#pragma once

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "records and elements are little-endian, and this machine is not"
#endif

enum { VERSION = 1, MAX_RECORD_WORDS = 8192 };
enum verb { CALL_HELLO, CALL_JOIN, CALL_RELEASE, CALL_POST, CALL_SEND = 6, CALL_RECEIVE };
enum { REPLY_WELCOME, REPLY_FAILED, REPLY_JOINED, REPLY_RECEIVED = 5 };
enum { HAS_COUNTS = 4, IS_UNCOUNTED = 8 };
enum outcome { DONE = -1, REFUSED, ABORTED, TIMED_OUT, MISMATCH, UNREACHABLE };

/* Added to the token of a Join, this names its group without waiting for the reply. */
#define BY_TOKEN (UINT64_C(1) << 31)
/* Marks a token that is the address of a `struct call`. */
#define BY_ADDRESS (UINT64_C(1) << 63)

/* The codes of docs/wire.md. */
enum kind { BARRIER, BROADCAST, SCATTER, GATHER, ALL_GATHER, REDUCE, ALL_REDUCE, REDUCE_SCATTER = 9, ALL_TO_ALL, KINDS };
enum type { NO_TYPE, U8, U16, U32, U64, U128, U256, I8, I16, I32, I64, F32 = 15, F64, F128 };
enum op { NO_OP, SUM, PRODUCT, MIN, MAX, AND, OR, XOR, LAND, LOR, LXOR };

/* Shared memory takes room only where it is touched. Its end is kept for short operations. */
#define SHARED_BYTES ((size_t)64 << 30)
enum { SHORT_BYTES = 1024 };

struct post {
    uint64_t verb, token, group, offset, input_len, output_len, flags;
    uint64_t kind, type, op, root, count, algorithm, tiles, transfer, skew, trigger, activate, quorum, grace_ns;
    uint64_t filter, reference[4];
};

/* A Send or a Receive. */
struct message {
    uint64_t verb, token, group, offset, input_len, output_len, peer, tag;
};

/* Calls that succeed or fail together, and their part of the shared memory. */
struct operation {
    /* Its claim, among the others in the order of their offsets. */
    size_t offset, len;
    struct operation *next_claim;
    atomic_int unanswered;
    _Atomic enum outcome outcome;
    char *error;
    /* No thread waits for it, so it is put in the endpoint's list once it has ended. */
    bool is_background;
    struct operation *next_ended;
};

struct call {
    struct operation *operation;
    /* The length of the message that a Receive got. */
    size_t received;
};

static struct {
    int socket;
    unsigned char *memory;
    size_t len;
    /* Guards what follows. */
    pthread_mutex_t lock;
    struct operation *claims, *ended;
    uint64_t reply[MAX_RECORD_WORDS];
} endpoint = {.socket = -1, .lock = PTHREAD_MUTEX_INITIALIZER};

/* The program says what is to happen when its endpoint has gone. */
__attribute__((noreturn)) static void lose_endpoint(void);

static size_t aligned(size_t len) { return (len + 63) / 64 * 64; }

static uint64_t token_of(struct call *call) { return BY_ADDRESS | (uintptr_t)call; }

static void send_record(const void *record, size_t len) {
    while (send(endpoint.socket, record, len, MSG_NOSIGNAL) < 0)
        if (errno != EINTR) lose_endpoint();
}

/* Waits for a reply while no operation is open, and gives its code, or -1 if the endpoint has gone. */
static int only_reply(void) {
    ssize_t len;
    while ((len = recv(endpoint.socket, endpoint.reply, sizeof endpoint.reply, 0)) < 0 && (errno == EAGAIN || errno == EINTR)) {}
    return len < 16 ? -1 : (int)endpoint.reply[0];
}

static rlim_t limit_of(int resource) {
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(resource, &limit);
    return limit.rlim_cur;
}

static bool say_hello(int memory) {
    uint64_t hello[] = {CALL_HELLO, 0, VERSION};
    struct iovec part = {hello, sizeof hello};
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof memory)];
    } rights = {.header = {.cmsg_len = CMSG_LEN(sizeof memory), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&rights.header), &memory, sizeof memory);
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    if (sendmsg(endpoint.socket, &message, MSG_NOSIGNAL) < 0) return false;
    return only_reply() == REPLY_WELCOME || !(errno = EPROTO);
}

static bool share_memory(void) {
    /* A file past `ulimit -f` would kill the process, and the program needs most of what `ulimit -v` allows. */
    for (endpoint.len = SHARED_BYTES; endpoint.len > limit_of(RLIMIT_FSIZE) || endpoint.len > limit_of(RLIMIT_AS) / 8;)
        endpoint.len /= 2;
    int file = memfd_create("genz", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (file < 0) return false;
    bool is_shared = ftruncate(file, endpoint.len) == 0 && fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK) == 0 &&
                     (endpoint.memory = mmap(NULL, endpoint.len, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)) != MAP_FAILED &&
                     say_hello(file);
    /* A core dump would read, and so allocate, all of it. */
    if (is_shared) madvise(endpoint.memory, endpoint.len, MADV_DONTDUMP);
    close(file);
    return is_shared;
}

/* On failure, `errno` says why. */
static bool attach(const char *folder, int rank) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/rank-%d", folder, rank);
    /* The kernel rounds this up to its tick, and needs no precise timer for a reply that comes sooner. */
    struct timeval patience = {.tv_usec = 1000};
    endpoint.socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    return endpoint.socket >= 0 && connect(endpoint.socket, (struct sockaddr *)&address, sizeof address) == 0 &&
           setsockopt(endpoint.socket, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) == 0 && share_memory();
}

/* Readies an operation with the first `len` bytes that are free, if there are so many. */
static bool claim(struct operation *operation, size_t len) {
    *operation = (struct operation){.len = aligned(len), .outcome = DONE};
    if (len == 0) return true;
    pthread_mutex_lock(&endpoint.lock);
    struct operation **link = &endpoint.claims;
    for (; *link && (*link)->offset - operation->offset < operation->len; link = &(*link)->next_claim)
        operation->offset = (*link)->offset + (*link)->len;
    bool fits = operation->offset + operation->len <= endpoint.len - (len > SHORT_BYTES ? endpoint.len / 16 : 0);
    if (fits) operation->next_claim = *link, *link = operation;
    pthread_mutex_unlock(&endpoint.lock);
    return fits;
}

/* Ends an operation's claim, and says whether it may be freed. One that failed may still be owed replies. */
static bool unclaim(struct operation *operation) {
    pthread_mutex_lock(&endpoint.lock);
    bool is_answered = operation->unanswered == 0;
    for (struct operation **link = &endpoint.claims; is_answered && operation->len && *link; link = &(*link)->next_claim) {
        if (*link != operation) continue;
        *link = operation->next_claim;
        break;
    }
    pthread_mutex_unlock(&endpoint.lock);
    if (is_answered) free(operation->error);
    return is_answered;
}

static bool has_ended(const struct operation *operation) { return operation->unanswered == 0 || operation->outcome != DONE; }

static void take_reply(struct call *call, const uint64_t *reply, size_t len) {
    struct operation *operation = call->operation;
    bool had_ended = has_ended(operation);
    if (reply[0] == REPLY_RECEIVED) call->received = reply[4];
    if (reply[0] == REPLY_FAILED && !had_ended) {
        /* A failure has five words, then the missing ranks, then its text. */
        const uint64_t *text = reply + 5 + reply[4];
        operation->error = strndup((const char *)text, len - 8 * (text - reply));
        operation->outcome = reply[2];
    }
    operation->unanswered--;
    if (operation->is_background && !had_ended && has_ended(operation))
        operation->next_ended = endpoint.ended, endpoint.ended = operation;
}

/* Takes one reply, for whichever thread it is, and says whether there was any. */
static bool read_reply(void) {
    pthread_mutex_lock(&endpoint.lock);
    ssize_t len = recv(endpoint.socket, endpoint.reply, sizeof endpoint.reply, MSG_DONTWAIT);
    bool is_lost = len == 0 || (len < 0 && errno != EAGAIN && errno != EINTR);
    if (len > 0 && endpoint.reply[1] & BY_ADDRESS) take_reply((struct call *)(endpoint.reply[1] ^ BY_ADDRESS), endpoint.reply, len);
    pthread_mutex_unlock(&endpoint.lock);
    if (is_lost) lose_endpoint();
    return len > 0;
}

/* Sleeps until there is a reply, or for about a tick. */
static void doze(void) { recv(endpoint.socket, &(char){0}, 1, MSG_PEEK); }

/* A background operation that has ended, or NULL. */
static struct operation *take_ended(void) {
    pthread_mutex_lock(&endpoint.lock);
    struct operation *operation = endpoint.ended;
    if (operation) endpoint.ended = operation->next_ended;
    pthread_mutex_unlock(&endpoint.lock);
    return operation;
}
