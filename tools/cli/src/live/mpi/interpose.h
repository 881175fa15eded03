/* Puts the shim beneath every way into an MPI function, so that no rank can make a call that the others do not see.
 *
 * C calls MPI_X. Fortran bindings, profilers and MPI-IO call PMPI_X. A foreign-function interface asks dlsym for
 * either in the MPI library itself, which preloading does not affect.
 */

#pragma once

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <mpi.h>
#include <stdatomic.h>
#include <stdint.h>
#include <unistd.h>

#include "route.h"

struct function {
    /* With the P of the profiling interface. */
    const char *name;
    void *wrapper, *real;
    /* Where MPI_X leads: to the program's profiler if it has one, which calls PMPI_X in turn, or else to the wrapper. */
    void *entry;
    atomic_ullong calls[ROUTES];
    struct function *next;
};

static struct function *functions;

/* Points the library's own symbols for `real` at the wrapper. The table is mapped read-only, and a write through
 * /proc changes this process's copy of it. */
static void redirect(void *real, void *wrapper) {
    Dl_info info;
    ElfW(Sym) *symbol;
    int memory = open("/proc/self/mem", O_WRONLY | O_CLOEXEC);
    while (dladdr1(real, &info, (void **)&symbol, RTLD_DL_SYMENT) && info.dli_saddr == real) {
        ElfW(Addr) value = symbol->st_value + ((uintptr_t)wrapper - (uintptr_t)real);
        if (pwrite(memory, &value, sizeof value, (uintptr_t)&symbol->st_value) != sizeof value) break;
    }
    if (memory >= 0) close(memory);
}

static void *library_of(void *address) {
    Dl_info info;
    return dladdr(address, &info) ? info.dli_fbase : NULL;
}

static void interpose(struct function *function) {
    if (function->real || !(function->real = dlsym(RTLD_NEXT, function->name))) return;
    function->entry = dlsym(RTLD_NEXT, function->name + 1);
    if (function->entry == function->real) {
        function->entry = function->wrapper;
    } else if (library_of(function->entry) == library_of(function->real)) {
        redirect(function->entry, function->wrapper);
        function->entry = function->wrapper;
    }
    redirect(function->real, function->wrapper);
    function->next = functions;
    functions = function;
}

/* These do nothing unless record.c has defined them. */
#ifndef RECORD
#define BEGIN_CALL
#define RECORD(...)
#define BEFORE_COMPLETION(count)
#define AFTER_COMPLETION(done, index)
#endif

/* Defines MPI_X and PMPI_X. The statements that follow the arguments may use `function`, and `real` to call the real
 * one. Each entry interposes too, since another library's constructor may call it before the shim's have run. */
#define WRAP(X, ...) WRAP_AS(X, MPI_##X, PMPI_##X, __VA_ARGS__)
#define WRAP_AS(X, plain, profiled, parameters, arguments, ...)                                                        \
    static int wrap_##X parameters;                                                                                    \
    static struct function function_##X = {.name = "PMPI_" #X, .wrapper = wrap_##X};                                   \
    __attribute__((constructor)) static void interpose_##X(void) { interpose(&function_##X); }                         \
    int profiled parameters __attribute__((alias("wrap_" #X)));                                                        \
    int plain parameters {                                                                                             \
        interpose_##X();                                                                                               \
        return ((__typeof__(&wrap_##X))function_##X.entry)arguments;                                                   \
    }                                                                                                                  \
    static int wrap_##X parameters {                                                                                   \
        struct function *function = &function_##X;                                                                     \
        interpose(function);                                                                                           \
        __typeof__(&wrap_##X) real = function->real;                                                                   \
        BEGIN_CALL;                                                                                                    \
        __VA_ARGS__;                                                                                                   \
    }

/* Wraps a function whose arguments are only passed on. They are all integers or pointers, each of which Linux's calling
 * conventions pass as one word, so one list of words suits every such function. */
#define WORDS(type) type a, type b, type c, type d, type e, type f, type g, type h, type i, type j, type k, type l, type m
#define WRAP_BLINDLY(X, before)                                                                                        \
    int plain_##X(WORDS(long)) __asm__("MPI_" #X), profiled_##X(WORDS(long)) __asm__("PMPI_" #X);                      \
    WRAP_AS(X, plain_##X, profiled_##X, (WORDS(long)), (WORDS()), before; return real(WORDS()))

#define LIST(...) __VA_ARGS__
