/* The steps of steps.h through UCX. Each side is a worker.
 *
 *     ucx_steps shm|verbs
 */
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

#include "steps.h"

struct side {
    ucp_worker_h worker;
    ucp_ep_h peer;
    ucs_status_ptr_t receive;
    uint64_t inbox;
};

static struct side sides[2];
static const ucp_request_param_t plain;
static const uint64_t message = 7;

static void check(ucs_status_t status, const char *call)
{
    if (status != UCS_OK) {
        fprintf(stderr, "ucx_steps: %s: %s\n", call, ucs_status_string(status));
        exit(1);
    }
}

#define CHECK(call) check(call, #call)

static void post(struct side *side)
{
    side->receive = ucp_tag_recv_nbx(side->worker, &side->inbox, 8, TAG, UINT64_MAX, &plain);
}

static void send_message(struct side *side)
{
    ucs_status_ptr_t request = ucp_tag_send_nbx(side->peer, &message, 8, TAG, &plain);
    if (UCS_PTR_IS_PTR(request)) {
        while (ucp_request_check_status(request) == UCS_INPROGRESS) {
            ucp_worker_progress(sides[0].worker);
            ucp_worker_progress(sides[1].worker);
        }
        ucp_request_free(request);
    } else {
        CHECK(UCS_PTR_STATUS(request));
    }
}

static void receive(struct side *side)
{
    while (ucp_request_check_status(side->receive) == UCS_INPROGRESS)
        ucp_worker_progress(side->worker);
    ucp_request_free(side->receive);
}

int main(int count, char **arguments)
{
    ucp_config_t *config;
    ucp_context_h context;
    CHECK(ucp_config_read(NULL, NULL, &config));
    /* Its reliable connections are wired up over datagrams. */
    CHECK(ucp_config_modify(config, "TLS", count > 1 && !strcmp(arguments[1], "verbs") ? "rc_verbs,ud_verbs" : "posix"));
    CHECK(ucp_init(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG}, config,
                   &context));
    for (int index = 0; index < 2; index++)
        CHECK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &sides[index].worker));
    for (int index = 0; index < 2; index++) {
        ucp_address_t *address;
        size_t length;
        CHECK(ucp_worker_get_address(sides[1 - index].worker, &address, &length));
        ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
        CHECK(ucp_ep_create(sides[index].worker, &to, &sides[index].peer));
    }
    /* Both workers finish connecting before either waits alone. */
    for (int index = 0; index < 2; index++) {
        ucs_status_ptr_t flush = ucp_worker_flush_nbx(sides[index].worker, &plain);
        while (UCS_PTR_IS_PTR(flush) && ucp_request_check_status(flush) == UCS_INPROGRESS) {
            ucp_worker_progress(sides[0].worker);
            ucp_worker_progress(sides[1].worker);
        }
    }
    count_steps(sides, sides + 1);
    return sides[0].inbox != message;
}
