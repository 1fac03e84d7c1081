/*
 * A client puts a greeting into a server, and a triggered put sends it back while the server sleeps.
 *
 *   cc -Idriver/capi/include driver/capi/examples/echo.c -Ltarget/release -lportals -o echo
 *   LD_LIBRARY_PATH=target/release ./echo
 */
#include <portals4.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define TRY(call) ((call) == PTL_OK ? (void)0 : (fprintf(stderr, "failed: %s\n", #call), exit(1)))

enum { INDEX = 0, TAG = 42 };

int main(void)
{
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, sockets)) return 1;
    int server = fork() == 0, other = sockets[server];
    close(sockets[!server]);

    ptl_handle_ni_t interface;
    ptl_pt_index_t index;
    TRY(PtlInit());
    TRY(PtlNIInit(PTL_IFACE_DEFAULT, PTL_NI_MATCHING | PTL_NI_PHYSICAL, PTL_PID_ANY, NULL, NULL, &interface));
    TRY(PtlPTAlloc(interface, 0, PTL_EQ_NONE, INDEX, &index));

    /* Puts with our tag land in `inbox`, and are counted. */
    char greeting[32] = "hello, portals", inbox[32] = "";
    ptl_handle_ct_t arrivals;
    ptl_handle_me_t entry;
    TRY(PtlCTAlloc(interface, &arrivals));
    ptl_me_t target = {.start = inbox, .length = sizeof inbox, .ct_handle = arrivals, .uid = PTL_UID_ANY,
                       .options = PTL_ME_OP_PUT | PTL_ME_EVENT_CT_COMM, .match_bits = TAG,
                       .match_id.phys = {PTL_NID_ANY, PTL_PID_ANY}};
    TRY(PtlMEAppend(interface, index, &target, PTL_PRIORITY_LIST, NULL, &entry));

    ptl_handle_md_t descriptor;
    ptl_md_t source = {server ? inbox : greeting, sizeof inbox, 0, PTL_EQ_NONE, PTL_CT_NONE};
    TRY(PtlMDBind(interface, &source, &descriptor));

    /* An address is all that a peer needs. Exchange them by any means. */
    ptl_process_t self, peer;
    TRY(PtlGetId(interface, &self));
    if (write(other, &self, sizeof self) != sizeof self || read(other, &peer, sizeof peer) != sizeof peer) return 1;

    if (server) {
        TRY(PtlTriggeredPut(descriptor, 0, sizeof inbox, PTL_NO_ACK_REQ, peer, INDEX, TAG, 0, NULL, 0, arrivals, 1));
        if (read(other, &(char){0}, 1) < 0) return 1; /* Sleeps until the client hangs up. */
    } else {
        ptl_ct_event_t count;
        TRY(PtlPut(descriptor, 0, sizeof greeting, PTL_NO_ACK_REQ, peer, INDEX, TAG, 0, NULL, 0));
        TRY(PtlCTWait(arrivals, 1, &count));
        printf("the server echoed: %s\n", inbox);
        close(other);
        wait(NULL);
    }
    TRY(PtlNIFini(interface));
    PtlFini();
    return strcmp(inbox, greeting) != 0;
}
