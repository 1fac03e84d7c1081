/* What the tests share: the plugin, ranks, connections and buffers. */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "interface.h"

#define SECRET "the plugin test's secret"

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == SUCCESS)
/* The call returns `code`, and logs a warning with these words in it. */
#define REFUSED(call, code, words) (forget_warnings(), CHECK((call) == (code)), CHECK(was_warned(words)))

extern const struct plugin *net;
extern void *context;
extern const char *plugin_path;
extern int rank, ranks;

_Noreturn void fail(const char *file, int line, const char *condition);
void forget_warnings(void);
bool was_warned(const char *words);
logger keep_log;
double seconds(void);

const struct plugin *load(int version), *adapt(int version, const void *table);
/* Over TCP there is only host memory, which then stands in where a test asks for a GPU's. */
extern bool is_over_tcp;
/* Runs `body` in this many new processes, between init and finalize. Only rank `victim` may be killed. */
void run(int count, int version, int victim, void body(void));
void barrier(void);

/* A connection to the next rank, and one from the rank before. A lone rank is both. */
struct link { void *sender, *receiver; };
struct link link_ring(void);
void unlink_ring(struct link link);

/* Registered memory. If its type is CUDA the CPU cannot touch `data`; `view` is a second mapping. */
struct memory { unsigned char *data, *view; size_t size; void *connection, *region; };
struct memory allocate(void *connection, size_t size, int type);
void release(struct memory memory);
void fill(unsigned char *bytes, size_t size, unsigned seed);
bool holds(const unsigned char *bytes, size_t size, unsigned seed);

/* One attempt each: the request is null for "try again". */
int try_send(struct memory *memory, size_t offset, size_t size, int tag, void **request);
int try_receive(struct memory *memory, size_t offset, size_t size, void **request);
void *flush(struct memory *memory, size_t offset, int size);
/* These try until there is a request, an end, or an error. */
int start_send(struct memory *memory, size_t offset, size_t size, int tag, void **request);
int finish(void *request, int *sizes);

void properties(void), many_connections(void), full_groups(void), threads(void), flush_settings(void);
void ring(void), sizes(void), closing_in_flight(void), bandwidth(void);
void bad_input(void), forked_child(void), peer_dies(void), peers_die_at_seeded_moments(void);
