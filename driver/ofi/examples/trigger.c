/* A send that waits for a counter. One endpoint talks to itself: the first message's arrival starts the second.
 *
 *   cc trigger.c -lfabric -o trigger && FI_PROVIDER=portcullis ./trigger
 */
#include <rdma/fi_cm.h>
#include <rdma/fi_trigger.h>
#include <stdio.h>
#include <stdlib.h>

#define OK(call) do { long code = (call); if (code < 0) { fprintf(stderr, "%s: %s\n", #call, fi_strerror(-code)); exit(1); } } while (0)

int main(void)
{
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cntr *arrivals;
    struct fid_ep *ep;
    hints->caps = FI_MSG | FI_TRIGGER;
    OK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    OK(fi_domain(fabric, info, &domain, NULL));
    OK(fi_av_open(domain, &(struct fi_av_attr){0}, &av, NULL));
    OK(fi_cntr_open(domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &arrivals, NULL));
    OK(fi_endpoint(domain, info, &ep, NULL));
    OK(fi_ep_bind(ep, &av->fid, 0));
    OK(fi_ep_bind(ep, &arrivals->fid, FI_RECV));
    OK(fi_enable(ep));

    char name[FI_NAME_MAX], first[8], second[8];
    fi_addr_t self;
    OK(fi_getname(&ep->fid, name, &(size_t){sizeof name}));
    OK(fi_av_insert(av, name, 1, &self, 0, NULL));
    OK(fi_recv(ep, first, sizeof first, NULL, FI_ADDR_UNSPEC, NULL));
    OK(fi_recv(ep, second, sizeof second, NULL, FI_ADDR_UNSPEC, NULL));

    /* Once one message has arrived, pass on what it brought. */
    struct fi_triggered_context when = {FI_TRIGGER_THRESHOLD, .trigger.threshold = {arrivals, 1}};
    struct fi_msg onward = {&(struct iovec){first, sizeof first}, NULL, 1, self, &when, 0};
    OK(fi_sendmsg(ep, &onward, FI_TRIGGER));

    OK(fi_inject(ep, "sesame", 7, self));
    OK(fi_cntr_wait(arrivals, 2, -1));
    printf("%s passed on \"%s\"\n", info->fabric_attr->prov_name, second);

    struct fid *objects[] = {&ep->fid, &arrivals->fid, &av->fid, &domain->fid, &fabric->fid};
    for (int i = 0; i < 5; i++) OK(fi_close(objects[i]));
    fi_freeinfo(info);
    fi_freeinfo(hints);
}
