/* What the provider's tests share. */
#ifndef RIG_H
#define RIG_H

#include <rdma/fi_cm.h>
#include <rdma/fi_trigger.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : failed(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == 0)
#define VERSION FI_VERSION(1, 17)

/* In milliseconds. No test that passes comes near it. */
enum { TIMEOUT = 60000 };

struct test {
    const char *name;
    void (*run)(void);
};
#define TEST(function) {#function, function}

/* Each ends with an empty test. */
extern const struct test object_tests[], message_tests[], memory_tests[];

/* An endpoint in a domain of its own. `done` counts its reads and writes, and `remote` what peers write. */
struct end {
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_cntr *done, *remote;
    struct fid_ep *ep;
    char name[FI_NAME_MAX];
};

/* The two that each test is given. Each has the other at the address 0. */
extern struct end a, b;

_Noreturn void failed(const char *file, int line, const char *condition);
void open_end(struct end *end);
void close_end(struct end *end);

/* The next completion, which must have this context. */
struct fi_cq_tagged_entry completion(struct end *end, void *context);

/* The same for one that has failed with `error`, and whose explanation must have these words. */
struct fi_cq_err_entry failure(struct end *end, void *context, int error, const char *words);

#endif
