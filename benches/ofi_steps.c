/* The steps of steps.h through libfabric, with the provider that FI_PROVIDER names. Each side is a domain. */
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <stdlib.h>

#include "steps.h"

struct side {
    struct fid_av *vector;
    struct fid_cq *queue;
    struct fid_ep *endpoint;
    fi_addr_t peer;
    uint64_t inbox;
    struct fi_cq_tagged_entry entry;
};

static struct side sides[2];
static const uint64_t message = 7;

static void check(ssize_t status, const char *call)
{
    if (status < 0) {
        fprintf(stderr, "ofi_steps: %s: %s\n", call, fi_strerror(-status));
        exit(1);
    }
}

#define CHECK(call) check(call, #call)

static void post(struct side *side)
{
    CHECK(fi_trecv(side->endpoint, &side->inbox, 8, NULL, side->peer, TAG, 0, side));
}

static void send_message(struct side *side)
{
    CHECK(fi_tinject(side->endpoint, &message, 8, side->peer, TAG));
}

/* The other side must answer while the two connect. */
__attribute__((noinline)) static void receive_later(struct side *side)
{
    ssize_t found;
    while ((found = fi_cq_read(side->queue, &side->entry, 1)) == -FI_EAGAIN)
        fi_cq_read(sides[side == sides].queue, NULL, 0);
    CHECK(found);
}

static void receive(struct side *side)
{
    if (fi_cq_read(side->queue, &side->entry, 1) != 1)
        receive_later(side);
}

int main(void)
{
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    hints->caps = FI_TAGGED | FI_DIRECTED_RECV;
    CHECK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
    for (struct side *side = sides; side < sides + 2; side++) {
        struct fid_domain *domain;
        CHECK(fi_domain(fabric, info, &domain, NULL));
        CHECK(fi_av_open(domain, &(struct fi_av_attr){0}, &side->vector, NULL));
        CHECK(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &side->queue, NULL));
        CHECK(fi_endpoint(domain, info, &side->endpoint, NULL));
        CHECK(fi_ep_bind(side->endpoint, &side->vector->fid, 0));
        CHECK(fi_ep_bind(side->endpoint, &side->queue->fid, FI_SEND | FI_RECV));
        CHECK(fi_enable(side->endpoint));
    }
    for (int index = 0; index < 2; index++) {
        char name[FI_NAME_MAX];
        CHECK(fi_getname(&sides[1 - index].endpoint->fid, name, &(size_t){sizeof name}));
        CHECK(fi_av_insert(sides[index].vector, name, 1, &sides[index].peer, 0, NULL));
    }
    count_steps(sides, sides + 1);
    return sides[0].inbox != message;
}
