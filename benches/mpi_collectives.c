/* Times one collective through any MPI, as portcullis-perf's test of the same name does.
 *
 *   mpicc -O2 mpi_collectives.c -o mpi_collectives
 *   mpirun -n 2 ./mpi_collectives TEST BYTES...
 *
 * Prints "TEST BYTES MICROSECONDS": the median of five batches, after a warm-up.
 * BYTES is the vector of an allreduce or a broadcast, and one rank's block in the others. The root goes round.
 */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BATCHES = 5, PAGE = 4096, FINALIZE_SECONDS = 3 };
static const double BATCH_SECONDS = 0.05;
static int rank, ranks, bytes, root;
static char *in, *out;

static void allreduce(void) { MPI_Allreduce(MPI_IN_PLACE, out, bytes / 8, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD); }
static void broadcast(void) { MPI_Bcast(out, bytes, MPI_BYTE, root = (root + 1) % ranks, MPI_COMM_WORLD); }
static void allgather(void) { MPI_Allgather(in, bytes, MPI_BYTE, out, bytes, MPI_BYTE, MPI_COMM_WORLD); }
static void alltoall(void) { MPI_Alltoall(in, bytes, MPI_BYTE, out, bytes, MPI_BYTE, MPI_COMM_WORLD); }
static void reduce_scatter(void) { MPI_Reduce_scatter_block(in, out, bytes / 8, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD); }

static const struct { const char *name; void (*step)(void); } TESTS[] = {
    {"allreduce_lat", allreduce}, {"broadcast_lat", broadcast},           {"allgather_lat", allgather},
    {"alltoall_lat", alltoall},   {"reduce_scatter_lat", reduce_scatter},
};

/* Seconds for one step, on the slowest rank. */
static double batch(void (*step)(void), int steps) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < steps; i++) step();
    double seconds = (MPI_Wtime() - start) / steps;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double microseconds(void (*step)(void)) {
    double times[BATCHES];
    batch(step, ranks);
    int steps = ranks + BATCH_SECONDS / batch(step, ranks);
    for (int b = 0; b < BATCHES; b++) times[b] = batch(step, steps);
    qsort(times, BATCHES, sizeof *times, by_value);
    return times[BATCHES / 2] * 1e6;
}

static void leave(int signal) { (void)signal, _exit(0); }

int main(int argc, char **argv) {
    void (*step)(void) = NULL;
    for (size_t i = 0; argc > 2 && i < sizeof TESTS / sizeof *TESTS; i++)
        if (!strcmp(argv[1], TESTS[i].name)) step = TESTS[i].step;
    if (!step) return fprintf(stderr, "usage: mpi_collectives TEST BYTES...\n"), 2;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int i = 2; i < argc; i++) {
        bytes = atoi(argv[i]);
        size_t room = ((size_t)bytes * ranks / PAGE + 1) * PAGE;
        in = aligned_alloc(PAGE, room), out = aligned_alloc(PAGE, room);
        if (!in || !out) MPI_Abort(MPI_COMM_WORLD, 1);
        explicit_bzero(in, room), explicit_bzero(out, room);
        double time = microseconds(step);
        if (rank == 0) printf("%s %d %.3f\n", argv[1], bytes, time), fflush(stdout);
        free(in), free(out);
    }
    /* MPICH over UCX often never returns from this on soft-RoCE. */
    signal(SIGALRM, leave), alarm(FINALIZE_SECONDS);
    return MPI_Finalize();
}
