/* So many local processes, all to all. Each figure is for the whole job, on however many processors
 * it is given. Memory is the host's: anonymous and shared pages, page tables and kernel objects.
 *
 *   start     each makes a context and a worker
 *   connect   each connects to every other, and sends it a message
 */
#include "workers.h"

#define USAGE "[start|connect]... [PROCESSES]..."
enum { START, CONNECT };

static const size_t USUAL_COUNTS[] = {64, 0};

static struct {
    atomic_long arrivals;
    struct card cards[];
} *shared;

static struct plan plan;
static size_t ranks, rank;
static ucp_worker_h worker;

static void progress(void) {
    if (!worker) usleep(500);
    else if (!ucp_worker_progress(worker)) sched_yield();
}

static void meet(void) {
    while (greetings) progress();
    BARRIER(shared->arrivals, ranks, progress());
}

static double host_mib(void) {
    double kib = host_kib("AnonPages:") + host_kib("Shmem:") + host_kib("PageTables:") + host_kib("Slab:");
    return kib / 1024;
}

static void start(void) {
    worker = open_worker(open_context(), &shared->cards[rank]);
}

static void connect_all(void) {
    for (size_t i = 1; i < ranks; i++) greet(worker, connect_to(worker, &shared->cards[(rank + i) % ranks]), 8);
}

static void measure(void (*step)(void), int test, const char *time_name, const char *memory_name) {
    meet();
    double memory = rank == 0 ? host_mib() : 0, began = now();
    meet();
    step();
    meet();
    if (rank != 0 || !wants(&plan, test)) return;
    report(time_name, ranks, (now() - began) * 1e3, "ms");
    report(memory_name, ranks, host_mib() - memory, "MiB");
}

int main(int argc, char **argv) {
    plan = parse_plan(argv, USAGE, USUAL_COUNTS);
    raise_descriptor_limit();
    for (size_t i = 0; i < plan.size_count; i++) {
        ranks = plan.sizes[i];
        CHECK(ranks <= 1024);
        shared = shared_memory(sizeof *shared + ranks * sizeof *shared->cards);
        for (rank = 0; rank < ranks; rank++) {
            if (spawn()) continue;
            measure(start, START, "start_time", "start_memory");
            measure(connect_all, CONNECT, "connect_time", "connect_memory");
            /* None may poll once another has gone. */
            BARRIER(shared->arrivals, ranks, usleep(500));
            _exit(0);
        }
        join_children();
    }
}
