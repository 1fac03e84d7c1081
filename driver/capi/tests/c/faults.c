/* A peer that is killed. Its events fail, and standard error says who it was and what became of it. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { SIZE = 300000, SEEDS = 4 };

static char memory[SIZE];

/* Serves side 0 from a new process, which dies within `longest` microseconds. */
static void serve_and_die(unsigned seed, int longest)
{
    pid_t victim = fork();
    if (victim == 0) {
        open_interface();
        ptl_me_t entry = entry_over(memory, SIZE);
        entry.options |= PTL_ME_EVENT_COMM_DISABLE;
        append(entry);
        meet();
        usleep(rand_r(&seed) % longest);
        raise(SIGKILL);
    }
    int status;
    EQUAL(waitpid(victim, &status, 0), victim);
    EQUAL(status, SIGKILL);
}

/* Puts and gets until one fails, and returns its event. */
static ptl_event_t transfer_until_failure(ptl_handle_md_t md)
{
    for (ptl_event_t event;;) {
        for (int is_put = 0; is_put < 2; is_put++) {
            OK(is_put ? PtlPut(md, 0, SIZE, PTL_ACK_REQ, peer, 0, 0, 0, NULL, 0) : PtlGet(md, 0, SIZE, peer, 0, 0, 0, NULL));
            OK(PtlEQWait(queue, &event));
            if (event.ni_fail_type != PTL_NI_OK) return event;
        }
    }
}

static void a_killed_peer_fails_its_transfers_and_is_named_once(void)
{
    for (unsigned seed = 0; seed < SEEDS; seed++) {
        if (side == 1) {
            serve_and_die(seed, 1 + 20000 * seed);
            continue;
        }
        open_interface();
        ptl_handle_md_t md = bind_memory(memory, SIZE, 0);
        FILE *errors = tmpfile();
        int usual = dup(STDERR_FILENO);
        meet();
        dup2(fileno(errors), STDERR_FILENO);
        ptl_event_t first = transfer_until_failure(md), later = transfer_until_failure(md);
        dup2(usual, STDERR_FILENO);
        EQUAL(first.ni_fail_type, PTL_NI_UNDELIVERABLE);
        EQUAL(later.ni_fail_type, PTL_NI_UNDELIVERABLE);

        char line[512], port[32];
        snprintf(port, sizeof port, ":%u) failed: ", peer.phys.pid);
        rewind(errors);
        CHECK(fgets(line, sizeof line, errors) && strstr(line, "portcullis: the peer (") && strstr(line, port));
        CHECK(!fgets(line, sizeof line, errors));
        fclose(errors);
        close(usual);
        PtlFini();
    }
}

const struct test fault_tests[] = {
    TEST(a_killed_peer_fails_its_transfers_and_is_named_once),
    {0},
};
