/* Tests the provider through libfabric, for what fabtests leaves out. It takes the names of tests, or runs all. */
#include "rig.h"

struct end a, b;

void failed(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
    abort();
}

void open_end(struct end *end)
{
    struct fi_info *info;
    struct fi_cntr_attr counter = {.wait_obj = FI_WAIT_UNSPEC};
    OK(fi_getinfo(VERSION, NULL, NULL, 0, NULL, &info));
    OK(fi_fabric(info->fabric_attr, &end->fabric, NULL));
    OK(fi_domain(end->fabric, info, &end->domain, NULL));
    OK(fi_av_open(end->domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &end->av, NULL));
    OK(fi_cq_open(end->domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_FD}, &end->cq, NULL));
    OK(fi_cntr_open(end->domain, &counter, &end->done, NULL));
    OK(fi_cntr_open(end->domain, &counter, &end->remote, NULL));
    OK(fi_endpoint(end->domain, info, &end->ep, NULL));
    OK(fi_ep_bind(end->ep, &end->av->fid, 0));
    OK(fi_ep_bind(end->ep, &end->cq->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_ep_bind(end->ep, &end->done->fid, FI_READ | FI_WRITE));
    OK(fi_ep_bind(end->ep, &end->remote->fid, FI_REMOTE_WRITE));
    OK(fi_enable(end->ep));
    OK(fi_getname(&end->ep->fid, end->name, &(size_t){sizeof end->name}));
    fi_freeinfo(info);
}

void close_end(struct end *end)
{
    struct fid *all[] = {&end->ep->fid, &end->remote->fid, &end->done->fid, &end->cq->fid, &end->av->fid, &end->domain->fid, &end->fabric->fid};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) OK(fi_close(all[i]));
}

struct fi_cq_tagged_entry completion(struct end *end, void *context)
{
    struct fi_cq_tagged_entry entry;
    CHECK(fi_cq_sread(end->cq, &entry, 1, NULL, TIMEOUT) == 1 && entry.op_context == context);
    return entry;
}

struct fi_cq_err_entry failure(struct end *end, void *context, int error, const char *words)
{
    /* The library may be newer than these headers, and its entry longer. */
    struct fi_cq_err_entry entry[2] = {0};
    CHECK(fi_cq_sread(end->cq, entry, 1, NULL, TIMEOUT) == -FI_EAVAIL && fi_cq_readerr(end->cq, entry, 0) == 1);
    const char *text = fi_cq_strerror(end->cq, entry->prov_errno, entry->err_data, NULL, 0);
    if (entry->op_context != context || entry->err != error || !strstr(text, words)) failed(words, entry->err, text);
    return *entry;
}

int main(int argc, char **argv)
{
    const struct test *groups[] = {object_tests, message_tests, memory_tests};
    int count = 0;
    for (int group = 0; group < 3; group++) {
        for (const struct test *test = groups[group]; test->name; test++) {
            bool is_wanted = argc == 1;
            for (int i = 1; i < argc; i++) is_wanted |= !strcmp(argv[i], test->name);
            if (!is_wanted) continue;
            open_end(&a);
            open_end(&b);
            CHECK(fi_av_insert(a.av, b.name, 1, NULL, 0, NULL) == 1 && fi_av_insert(b.av, a.name, 1, NULL, 0, NULL) == 1);
            test->run();
            close_end(&a);
            close_end(&b);
            printf("ok %s\n", test->name);
            fflush(stdout);
            count++;
        }
    }
    return count == 0;
}
