/*
 * Exercises an MPI library.
 *
 *   mpirun -n RANKS mpi-test [OPTION...] [TEST...]    runs the named tests, or all of them
 *
 *   --brief    fewer repetitions
 *   --threads  the tests of MPI_THREAD_MULTIPLE instead
 *   --large    the tests that need gigabytes instead
 *   --windows  only the tests of windows
 *   --without=TEST  leaves that test out
 *   --die      the last rank kills itself while the rest wait for it
 *   --hang     every rank sends with one tag, and waits for another
 */
#include <signal.h>

#include "check.h"

int rank, ranks, next, previous;
bool brief;
static bool die, hang;
static const char *left_out[32];
static int left_out_count;

/* The groups of tests that each option chooses. */
typedef const struct test *const suite[7];
static suite usual = {message_tests, edge_tests, load_tests, collective_tests, window_tests, accumulate_tests};
static suite threads = {thread_tests}, large = {large_tests}, windows = {window_tests, accumulate_tests};
static const struct test *const *groups = usual;

void failed(const char *file, int line, const char *condition)
{
    fprintf(stderr, "rank %d: %s:%d: failed: %s\n", rank, file, line, condition);
    MPI_Abort(WORLD, 1);
    abort();
}

static uint64_t word_at(size_t offset, unsigned seed) { return (offset + seed + 1) * 0x9e3779b97f4a7c15u; }

void *patterned(size_t size, unsigned seed)
{
    uint64_t *words = malloc(size + 8);
    CHECK(words);
    for (size_t offset = 0; offset < size; offset += 8) words[offset / 8] = word_at(offset, seed);
    return words;
}

bool has_pattern(const void *buffer, size_t size, unsigned seed)
{
    size_t whole = size / 8 * 8;
    for (size_t offset = 0; offset < whole; offset += 8) {
        uint64_t word = word_at(offset, seed);
        if (memcmp((const char *)buffer + offset, &word, 8)) return false;
    }
    uint64_t last = word_at(whole, seed);
    return !memcmp((const char *)buffer + whole, &last, size - whole);
}

/* Runs the test of this name, or all of them for a null name, and returns how many ran. */
static int run(const char *name)
{
    int count = 0;
    for (int group = 0; groups[group]; group++) {
        for (const struct test *test = groups[group]; test->name; test++) {
            bool is_wanted = !name || !strcmp(name, test->name);
            for (int i = 0; i < left_out_count; i++) is_wanted &= strcmp(left_out[i], test->name) != 0;
            if (!is_wanted) continue;
            double start = MPI_Wtime();
            test->run();
            MPI_Barrier(WORLD);
            if (rank == 0) printf("ok %s (%.2f s)\n", test->name, MPI_Wtime() - start);
            fflush(stdout);
            count++;
        }
    }
    return count;
}

int main(int argc, char **argv)
{
    int provided, first = 1;
    for (; first < argc; first++) {
        if (!strcmp(argv[first], "--brief")) brief = true;
        else if (!strcmp(argv[first], "--threads")) groups = threads;
        else if (!strcmp(argv[first], "--large")) groups = large;
        else if (!strcmp(argv[first], "--windows")) groups = windows;
        else if (!strcmp(argv[first], "--die")) die = true;
        else if (!strcmp(argv[first], "--hang")) hang = true;
        else if (!strncmp(argv[first], "--without=", 10) && left_out_count < COUNT_OF(left_out))
            left_out[left_out_count++] = argv[first] + 10;
        else break;
    }
    int wanted = groups == threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE;
    MPI_Init_thread(&argc, &argv, wanted, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(provided >= wanted && ranks >= 2);
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;

    if (die) {
        MPI_Barrier(WORLD);
        if (rank == ranks - 1) raise(SIGKILL);
        MPI_Recv(NULL, 0, MPI_BYTE, ranks - 1, 0, WORLD, MPI_STATUS_IGNORE);
    }
    if (hang) MPI_Sendrecv(&rank, 1, MPI_INT, next, 17, &provided, 1, MPI_INT, previous, 71, WORLD, MPI_STATUS_IGNORE);
    if (first == argc) run(NULL);
    for (int name = first; name < argc; name++) CHECK(run(argv[name]) == 1);
    return MPI_Finalize();
}
