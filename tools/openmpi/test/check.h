/* What the MPI tests share. Each test runs on every rank, of two or more. */
#ifndef CHECK_H
#define CHECK_H

#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define CHECK(condition) ((condition) ? (void)0 : failed(__FILE__, __LINE__, #condition))

struct test {
    const char *name;
    void (*run)(void);
};
#define TEST(function) {#function, function}

/* Each ends with an empty test. */
extern const struct test message_tests[], edge_tests[], load_tests[], large_tests[], collective_tests[];
extern const struct test window_tests[], accumulate_tests[], thread_tests[];

/* `next` and `previous` are this rank's neighbours in a ring. */
extern int rank, ranks, next, previous;

/* Set by --brief: fewer repetitions, for an emulated machine. */
extern bool brief;

_Noreturn void failed(const char *file, int line, const char *condition);

/* A new buffer whose bytes follow from `seed` and their position, and the test for them. */
void *patterned(size_t size, unsigned seed);
bool has_pattern(const void *buffer, size_t size, unsigned seed);

#endif
