/* UCX's tagged send and receive of 8 bytes, cut into the steps that `make instructions` counts for Portcullis.
 *
 *     ucx_steps shm|verbs
 *
 * Two workers take turns in one thread, so no step ever waits. Each step ends as ours does: a send when its
 * buffer is free, and a receive when its request has been found complete, and freed. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

enum { ROUNDS = 192, TAG = 1, FLIGHT_MICROSECONDS = 2000 };

struct side {
    ucp_worker_h worker;
    ucp_ep_h peer;
    ucs_status_ptr_t receive;
    uint64_t inbox;
};

typedef void step(struct side *);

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

/* Callgrind counts what runs inside this. */
__attribute__((noipa)) static void steps_counted(step *run, struct side *side)
{
    run(side);
    __asm__ volatile("");
}

/* Callgrind writes a file after this. */
__attribute__((noipa)) static void steps_dump(const char *name)
{
    printf("%d %d %s\n", 2 * ROUNDS, 2 * ROUNDS, name);
}

static void nothing(struct side *side)
{
    (void)side;
}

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

/* Runs the rounds, and counts the step `chosen` in each. */
static void rounds(step *chosen, const char *name)
{
    step *const steps[] = {nothing, post, send_message, receive};
    for (int round = 0; round < ROUNDS; round++) {
        for (int next = 0; next < 4; next++) {
            if (steps[next] == receive)
                usleep(FLIGHT_MICROSECONDS);
            for (struct side *side = sides; side < sides + 2; side++) {
                if (steps[next] == chosen)
                    steps_counted(chosen, side);
                else
                    steps[next](side);
            }
        }
    }
    if (chosen)
        steps_dump(name);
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
    rounds(NULL, NULL);
    rounds(nothing, "nothing");
    rounds(post, "post_receive");
    rounds(send_message, "send");
    rounds(receive, "receive");
    return sides[0].inbox != message;
}
