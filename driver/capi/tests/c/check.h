/* What the C tests share. Each test runs in two fresh processes: side 0 and side 1. */
#ifndef CHECK_H
#define CHECK_H

#include <portals4.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define EQUAL(actual, expected) check_equal((long long)(actual), (long long)(expected), #actual, __FILE__, __LINE__)
#define CHECK(condition) EQUAL(!!(condition), 1)
#define OK(call) EQUAL(call, PTL_OK)
#define INVALID(call) EQUAL(call, PTL_ARG_INVALID)

struct test {
    const char *name;
    void (*run)(void);
};
#define TEST(function) {#function, function}

/* Each ends with an empty test. */
extern const struct test fault_tests[], input_tests[], memory_tests[], process_tests[], translation_tests[];

extern int side;

/* Set by open_interface, which also takes table index 0 for `queue`. */
extern ptl_handle_ni_t interface;
extern ptl_handle_eq_t queue;
extern ptl_process_t self, peer;

void check_equal(long long actual, long long expected, const char *what, const char *file, int line);

/* Opens a physical, matching interface, and learns the other side's address. */
void open_interface(void);

/* Returns when both sides have called it. */
void meet(void);

/* Trades `size` bytes with the other side. */
void trade(const void *mine, void *theirs, size_t size);

/* An entry that anyone may put to and get from, and that reports only messages. */
ptl_me_t entry_over(void *start, ptl_size_t length);
ptl_handle_me_t append(ptl_me_t entry);

/* A descriptor that reports to `queue`, but not its SEND events. */
ptl_handle_md_t bind_memory(void *start, ptl_size_t length, unsigned options);

/* The next event of `queue`, which must be a success of this type. */
ptl_event_t expect(ptl_event_kind_t type);

/* Checks that every function returns PTL_NO_INIT. */
void every_call_finds_no_library(ptl_handle_any_t handle);

void fill(void *buffer, size_t size, unsigned seed);
bool is_filled(const void *buffer, size_t size, unsigned seed);

#endif
