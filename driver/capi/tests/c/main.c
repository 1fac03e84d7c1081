/*
 * Tests libportals through its header, on the fabric that PORTCULLIS_FABRIC names.
 *
 *   c-test [WORD]    runs the tests whose names contain WORD, or all of them
 */
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { SECONDS_FOR_A_TEST = 90 };

int side;
ptl_handle_ni_t interface;
ptl_handle_eq_t queue;
ptl_process_t self, peer;
static int other_side;

void check_equal(long long actual, long long expected, const char *what, const char *file, int line)
{
    if (actual == expected) return;
    fprintf(stderr, "side %d: %s:%d: %s is %lld, not %lld\n", side, file, line, what, actual, expected);
    _exit(1);
}

void trade(const void *mine, void *theirs, size_t size)
{
    EQUAL(send(other_side, mine, size, MSG_NOSIGNAL), size);
    EQUAL(recv(other_side, theirs, size, MSG_WAITALL), size);
}

void meet(void) { trade("", &(char){0}, 1); }

void open_interface(void)
{
    ptl_pt_index_t index;
    OK(PtlInit());
    OK(PtlNIInit(PTL_IFACE_DEFAULT, PTL_NI_MATCHING | PTL_NI_PHYSICAL, PTL_PID_ANY, NULL, NULL, &interface));
    OK(PtlEQAlloc(interface, 1024, &queue));
    OK(PtlPTAlloc(interface, 0, queue, 0, &index));
    OK(PtlGetId(interface, &self));
    trade(&self, &peer, sizeof self);
}

ptl_me_t entry_over(void *start, ptl_size_t length)
{
    unsigned quiet = PTL_ME_EVENT_LINK_DISABLE | PTL_ME_EVENT_UNLINK_DISABLE;
    return (ptl_me_t){.start = start, .length = length, .ct_handle = PTL_CT_NONE, .uid = PTL_UID_ANY,
                      .options = PTL_ME_OP_PUT | PTL_ME_OP_GET | quiet, .match_id.phys = {PTL_NID_ANY, PTL_PID_ANY}};
}

ptl_handle_me_t append(ptl_me_t entry)
{
    ptl_handle_me_t handle;
    OK(PtlMEAppend(interface, 0, &entry, PTL_PRIORITY_LIST, NULL, &handle));
    return handle;
}

ptl_handle_md_t bind_memory(void *start, ptl_size_t length, unsigned options)
{
    ptl_handle_md_t handle;
    ptl_md_t descriptor = {start, length, options | PTL_MD_EVENT_SEND_DISABLE, queue, PTL_CT_NONE};
    OK(PtlMDBind(interface, &descriptor, &handle));
    return handle;
}

ptl_event_t expect(ptl_event_kind_t type)
{
    ptl_event_t event;
    OK(PtlEQWait(queue, &event));
    EQUAL(event.type, type);
    EQUAL(event.ni_fail_type, PTL_NI_OK);
    return event;
}

static unsigned char byte_at(size_t offset, unsigned seed) { return offset * 7 + offset / 251 + seed; }

void fill(void *buffer, size_t size, unsigned seed)
{
    for (size_t i = 0; i < size; i++) ((unsigned char *)buffer)[i] = byte_at(i, seed);
}

bool is_filled(const void *buffer, size_t size, unsigned seed)
{
    for (size_t i = 0; i < size; i++) {
        if (((const unsigned char *)buffer)[i] != byte_at(i, seed)) return false;
    }
    return true;
}

static bool passes(const struct test *test)
{
    int sockets[2];
    pid_t sides[2];
    EQUAL(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets), 0);
    for (side = 0; side < 2; side++) {
        CHECK((sides[side] = fork()) >= 0);
        if (sides[side]) continue;
        other_side = sockets[side];
        close(sockets[!side]);
        alarm(SECONDS_FOR_A_TEST);
        test->run();
        meet();
        PtlFini();
        exit(0);
    }
    close(sockets[0]);
    close(sockets[1]);
    int first, second;
    pid_t ended = wait(&first);
    if (first) kill(sides[ended == sides[0]], SIGKILL);
    wait(&second);
    if (WIFSIGNALED(first)) fprintf(stderr, "side %d: %s\n", ended == sides[1], strsignal(WTERMSIG(first)));
    return !first && !second;
}

int main(int argc, char **argv)
{
    const struct test *groups[] = {input_tests, translation_tests, memory_tests, process_tests, fault_tests};
    int ran = 0, failed = 0;
    for (int group = 0; group < COUNT_OF(groups); group++) {
        for (const struct test *test = groups[group]; test->name; test++) {
            if (argc > 1 && !strstr(test->name, argv[1])) continue;
            bool passed = passes(test);
            printf("%s %s\n", passed ? "ok" : "FAILED", test->name);
            fflush(stdout);
            ran++;
            failed += !passed;
        }
    }
    return ran == 0 || failed > 0;
}
