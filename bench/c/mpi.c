/* Two ranks of an MPI, on malloc'ed buffers. As in the usual MPI benchmarks, the loops do not touch
 * the bytes. They are checked after each batch.
 *
 *   pingpong    the latency of one way
 *   window      up to 64 nonblocking sends, and then a reply: the bandwidth
 *   allreduce   the time of a sum of 64-bit words
 */
#include "measure.h"

#include <mpi.h>

#define USAGE "[pingpong|window|allreduce]... [SIZE]..."
#define MOST_IN_FLIGHT 64

static const size_t USUAL_SIZES[] = {8, KIB, 8 * KIB, 64 * KIB, MIB, 4 * MIB, 0};

static int rank, size, words, window;
static uint64_t *source, *sinks[MOST_IN_FLIGHT];

static void pingpong(void) {
    if (rank == 0) MPI_Send(source, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(sinks[0], size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(source, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
}

static void windowed(void) {
    MPI_Request requests[MOST_IN_FLIGHT];
    for (int i = 0; i < window; i++)
        if (rank == 0) MPI_Isend(source, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
        else MPI_Irecv(sinks[i], size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[i]);
    MPI_Waitall(window, requests, MPI_STATUSES_IGNORE);
    if (rank == 0) MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    else MPI_Send(NULL, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
}

static void allreduce(void) {
    MPI_Allreduce(source, sinks[0], words, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
}

static const struct test {
    const char *name;
    void (*step)(void);
} TESTS[] = {{"pingpong", pingpong}, {"window", windowed}, {"allreduce", allreduce}}, *test;

static double batch(long count) {
    static uint64_t first;
    first += 0x9e3779b97f4a7c15;
    for (int i = 0; i < words; i++) source[i] = first + i;
    MPI_Barrier(MPI_COMM_WORLD);
    double start = now();
    for (long i = 0; i < count; i++) test->step();
    double seconds = now() - start;
    MPI_Bcast(&seconds, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);

    for (int i = 0; test->step == allreduce && i < words; i++) source[i] *= 2;
    for (int i = 0; (rank == 1 || test->step != windowed) && i < window; i++)
        CHECK(!memcmp(sinks[i], source, size));
    return seconds;
}

static void measure(void) {
    words = (size + 7) / 8;
    window = test->step == windowed ? window_for(size, MOST_IN_FLIGHT) : 1;
    CHECK(source = calloc(words, 8));
    for (int i = 0; i < window; i++) CHECK(sinks[i] = calloc(words, 8));
    double each = seconds_each(batch, 2) / (test->step == pingpong ? 2 : window);
    if (rank == 0 && window > 1) report(test->name, size, size / each / MIB, "MiB/s");
    if (rank == 0 && window == 1) report(test->name, size, each * 1e6, "us");
    free(source);
    for (int i = 0; i < window; i++) free(sinks[i]);
}

int main(int argc, char **argv) {
    struct plan plan = parse_plan(argv, USAGE, USUAL_SIZES);
    int ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    CHECK(ranks == 2);
    pin(rank);
    for (test = TESTS; test < TESTS + COUNT(TESTS); test++)
        for (size_t i = 0; wants(&plan, test - TESTS) && i < plan.size_count; i++) {
            CHECK(plan.sizes[i] <= 1024 * MIB);
            size = plan.sizes[i];
            measure();
        }
    MPI_Finalize();
}
