/* What is offered and declined, and the lives of objects and of peers. */
#include <poll.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig.h"

static bool is_offered(struct fi_info *hints)
{
    struct fi_info *all = NULL;
    bool found = false;
    if (fi_getinfo(VERSION, NULL, NULL, 0, hints, &all) != 0) return false;
    for (struct fi_info *info = all; info; info = info->next) found |= strstr(info->fabric_attr->prov_name, "portcullis") != NULL;
    fi_freeinfo(all);
    return found;
}

#define DECLINED(change)                     \
    do {                                     \
        struct fi_info *it = fi_allocinfo(); \
        CHECK(is_offered(it));               \
        change;                              \
        CHECK(!is_offered(it));              \
        fi_freeinfo(it);                     \
    } while (0)

static void what_does_not_work_is_declined(void)
{
    DECLINED(it->ep_attr->type = FI_EP_MSG);
    DECLINED(it->ep_attr->type = FI_EP_DGRAM);
    DECLINED(it->caps = FI_MSG | FI_HMEM);
    DECLINED(it->caps = FI_COLLECTIVE);
    DECLINED(it->tx_attr->msg_order = FI_ORDER_SAW);
    DECLINED(it->tx_attr->op_flags = FI_COMMIT_COMPLETE);
    DECLINED(it->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT);
    DECLINED(it->addr_format = FI_ADDR_STR);
    /* It is never what a program gets that has not named it. */
    DECLINED(unsetenv("FI_PROVIDER"));
    setenv("FI_PROVIDER", "portcullis", 1);
}

static void misuse_is_refused(void)
{
    char byte = 0, nowhere[FI_NAME_MAX] = {0};
    struct fid_mr *first, *second;
    fi_addr_t index = 0;
    CHECK(fi_close(&a.cq->fid) == -FI_EBUSY && fi_close(&a.domain->fid) == -FI_EBUSY);
    CHECK(fi_ep_bind(a.ep, &a.done->fid, FI_SEND) == -FI_EOPBADSTATE);
    CHECK(fi_inject(a.ep, &byte, 1, 1) == -FI_EINVAL && fi_inject(a.ep, &byte, 1, FI_ADDR_UNSPEC) == -FI_EINVAL);
    CHECK(fi_av_insert(a.av, nowhere, 1, &index, 0, NULL) == 0 && index == FI_ADDR_NOTAVAIL);
    OK(fi_mr_reg(a.domain, &byte, 1, FI_REMOTE_READ, 0, 7, 0, &first, NULL));
    CHECK(fi_mr_reg(a.domain, &byte, 1, FI_REMOTE_READ, 0, 7, 0, &second, NULL) == -FI_ENOKEY);
    OK(fi_close(&first->fid));
    CHECK(fi_atomic(a.ep, &byte, 1 << 20, NULL, 0, 0, 7, FI_UINT8, FI_SUM, NULL) == -FI_EMSGSIZE);
    CHECK(fi_atomic(a.ep, &byte, 1, NULL, 0, 0, 7, FI_FLOAT, FI_BOR, NULL) == -FI_EOPNOTSUPP);
    OK(fi_av_remove(a.av, &(fi_addr_t){0}, 1, 0));
    CHECK(fi_inject(a.ep, &byte, 1, 0) == -FI_EINVAL);
}

static void a_descriptor_wakes_a_program_that_makes_no_call(void)
{
    char byte;
    struct pollfd ready = {.events = POLLIN};
    struct fid *queue = &b.cq->fid;
    OK(fi_control(queue, FI_GETWAIT, &ready.fd));
    OK(fi_recv(b.ep, &byte, 1, NULL, FI_ADDR_UNSPEC, &byte));
    OK(fi_trywait(b.fabric, &queue, 1));
    OK(fi_inject(a.ep, "x", 1, 0));
    do CHECK(poll(&ready, 1, TIMEOUT) == 1);
    while (fi_trywait(b.fabric, &queue, 1) == 0);
    struct fi_cq_tagged_entry entry;
    fi_addr_t source;
    CHECK(fi_cq_readfrom(b.cq, &entry, 1, &source) == 1 && source == 0 && byte == 'x');
}

static void a_dead_peer_is_an_explained_error(void)
{
    static char large[1 << 20];
    char name[FI_NAME_MAX], words[32];
    pid_t child = fork();
    if (child == 0) {
        struct end end;
        open_end(&end);
        CHECK(fi_av_insert(end.av, a.name, 1, NULL, 0, NULL) == 1);
        OK(fi_inject(end.ep, end.name, sizeof end.name, 0));
        alarm(TIMEOUT / 1000);
        for (;;) pause();
    }
    fi_addr_t peer;
    OK(fi_recv(a.ep, name, sizeof name, NULL, FI_ADDR_UNSPEC, name));
    completion(&a, name);
    CHECK(fi_av_insert(a.av, name, 1, &peer, 0, NULL) == 1);
    OK(fi_tsend(a.ep, large, sizeof large, NULL, peer, 0, large));
    OK(fi_trecv(a.ep, name, 1, NULL, peer, 0, 0, name));
    CHECK(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);
    snprintf(words, sizeof words, "pid %d", child);
    failure(&a, large, FI_EHOSTUNREACH, words);
    failure(&a, name, FI_EHOSTUNREACH, words);
    OK(fi_trecvmsg(a.ep, &(struct fi_msg_tagged){.addr = peer, .context = name}, FI_PEEK));
    failure(&a, name, FI_EHOSTUNREACH, words);
    OK(fi_inject_write(a.ep, name, 1, peer, 0, 0));
    failure(&a, NULL, FI_EHOSTUNREACH, words);
    CHECK(fi_cntr_wait(a.done, 1, TIMEOUT) == -FI_EAVAIL && fi_cntr_readerr(a.done) == 1);
}

const struct test object_tests[] = {
    TEST(what_does_not_work_is_declined),
    TEST(misuse_is_refused),
    TEST(a_descriptor_wakes_a_program_that_makes_no_call),
    TEST(a_dead_peer_is_an_explained_error),
    {0},
};
