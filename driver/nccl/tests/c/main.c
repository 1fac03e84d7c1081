/* Loads the plugin as NCCL does, and drives it. It needs an adapter, or PORTCULLIS_FABRIC=tcp.
 *
 *   nccl-test PLUGIN [--bandwidth]
 */
#include "rig.h"

static const struct { const char *name; int ranks, version, victim; void (*body)(void); } tests[] = {
    {"properties, and communicators that come and go", 1, 12, -1, properties},
    {"a ring of pipelined channels, with flushes", 3, 12, -1, ring},
    {"the same through version 11", 2, 11, -1, ring},
    {"the same through version 10", 2, 10, -1, ring},
    {"the same through version 9", 2, 9, -1, ring},
    {"the same through version 8", 2, 8, -1, ring},
    {"sizes from 0 to 64 MiB", 2, 12, -1, sizes},
    {"many connections", 1, 12, -1, many_connections},
    {"the full number of grouped requests", 1, 11, -1, full_groups},
    {"several proxy threads", 1, 12, -1, threads},
    {"a flush is a read, unless it is turned off", 1, 12, -1, flush_settings},
    {"closing with work in flight", 2, 12, -1, closing_in_flight},
    {"bad input", 1, 12, -1, bad_input},
    {"a forked child", 1, 12, -1, forked_child},
    {"a peer that dies", 2, 12, 1, peer_dies},
};

/* NCCL then turns to another network. */
static void init_fails_with_a_cause(void) {
    setenv("PORTCULLIS_DEVICE", "absent0", 1);
    REFUSED(load(12)->init(&context, 1, NULL, keep_log, NULL), SYSTEM_ERROR, "absent0");
    unsetenv("PORTCULLIS_DEVICE");
    setenv("PORTCULLIS_FLUSH", "sometimes", 1);
    REFUSED(load(12)->init(&context, 1, NULL, keep_log, NULL), INVALID_USAGE, "auto, read or off");
    unsetenv("PORTCULLIS_FLUSH");
}

int main(int count, char **arguments) {
    CHECK(count == 2 || (count == 3 && !strcmp(arguments[2], "--bandwidth")));
    plugin_path = arguments[1];
    is_over_tcp = getenv("PORTCULLIS_FABRIC") && !strcmp(getenv("PORTCULLIS_FABRIC"), "tcp");
    setenv("PORTCULLIS_SECRET", SECRET, 1);
    setvbuf(stdout, NULL, _IONBF, 0);
    if (count == 3) {
        run(2, 12, -1, bandwidth);
        return 0;
    }
    for (unsigned index = 0; index < sizeof tests / sizeof *tests; index++) {
        void (*body)(void) = tests[index].body;
        /* These need what only an adapter has: flushes, and memory that it refuses. */
        if (is_over_tcp && (body == full_groups || body == flush_settings || body == bad_input)) continue;
        double start = seconds();
        printf("%s ... ", tests[index].name);
        run(tests[index].ranks, tests[index].version, tests[index].victim, tests[index].body);
        printf("ok, %.1f s\n", seconds() - start);
    }
    peers_die_at_seeded_moments();
    if (!is_over_tcp) init_fails_with_a_cause();
    puts("the plugin passed");
    return 0;
}
