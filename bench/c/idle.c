/* What idle peers cost a worker. For each count there is a hub: a worker with so many idle peers,
 * and one active one. The idle peers are workers in four other processes. Each has connected to the
 * hub, as the hub has to it, and they have exchanged a message.
 *
 *   memory   for each endpoint of the last hub:
 *              private    its process's anonymous pages and page tables
 *              shared     one end's half of the host's new shared memory
 *              kernel     one end's half of the kernel's new objects: sockets, files and mappings
 *              total      the sum of those
 *              resident   the growth of its process's RSS, where a shared page counts in full
 *   time     an idle progress call and the active pair's latency, and their growth over those of
 *            the first hub. The hubs take turns, so that a host that drifts affects all alike
 *   bulk     the memory again, after 128 KiB each way and a rest of a hundred times -t
 */
#include "workers.h"

#define USAGE "[memory|time|bulk]... [PEERS]..."
enum { MEMORY, TIME, BULK };
enum stage { CONNECTING, TIMING, TIMED, OVER };
#define PEER_PROCESSES 4
#define MOST_HUBS 8
#define TURNS 11
#define ECHO_TAG 1

static const size_t USUAL_COUNTS[] = {1, 100, 1000, 0};

static struct {
    atomic_long arrivals;
    atomic_int stage;
    struct card hubs[MOST_HUBS], echoes[MOST_HUBS], peers[];
} *shared;

static struct plan plan;
static size_t hub_count;
/* This process's: the hubs, the active peers, or some of the idle ones. */
static ucp_worker_h *workers;
static size_t worker_count;

static void progress_all(void) {
    unsigned count = 0;
    for (size_t i = 0; i < worker_count; i++) count += ucp_worker_progress(workers[i]);
    if (!count) sched_yield();
}

/* Where the hubs' process and those of the idle peers wait for each other. */
static void meet(void) {
    while (greetings) progress_all();
    BARRIER(shared->arrivals, 1 + PEER_PROCESSES, progress_all());
}

static void sleep_until(enum stage stage) {
    while (shared->stage < stage) usleep(20000);
}

static void rest(double seconds) {
    for (double end = now() + seconds; now() < end; usleep(2000)) progress_all();
}

static void exchange_bulk(ucp_ep_h *eps, size_t count, int is_hub) {
    for (int round = 0; round < 4; round++) {
        for (size_t i = 0; i < 2 * count; i++)
            greet(workers[is_hub ? hub_count - 1 : i / 2], eps[i / 2], 16 * KIB);
        meet();
    }
    rest(100 * point_seconds);
    meet();
}

static void be_idle_peers(size_t first, size_t most) {
    ucp_context_h context = open_context();
    ucp_ep_h *eps = calloc(most, sizeof *eps);
    size_t used = 0;
    for (size_t peer = first; peer < most; peer += PEER_PROCESSES)
        workers[worker_count++] = open_worker(context, &shared->peers[peer]);
    for (size_t hub = 0; hub < hub_count; hub++) {
        meet();
        meet();
        for (used = 0; first + used * PEER_PROCESSES < plan.sizes[hub]; used++)
            greet(workers[used], eps[used] = connect_to(workers[used], &shared->hubs[hub]), 8);
        meet();
        rest(point_seconds);
    }
    meet();
    sleep_until(TIMED);
    if (wants(&plan, BULK)) exchange_bulk(eps, used, 0);
}

/* Returns each message, which says at which hub the next will be. */
static void be_active_peers(void) {
    ucp_context_h context = open_context();
    ucp_ep_h eps[MOST_HUBS];
    pin(0);
    for (size_t hub = 0; hub < hub_count; hub++) workers[hub] = open_worker(context, &shared->echoes[hub]);
    sleep_until(TIMING);
    for (size_t hub = 0; hub < hub_count; hub++) eps[hub] = connect_to(workers[hub], &shared->hubs[hub]);
    for (size_t hub = 0, next; hub < hub_count; hub = next) {
        finish(workers[hub], receive_tag(workers[hub], &next, sizeof next, ECHO_TAG));
        finish(workers[hub], send_tag(eps[hub], &next, sizeof next, ECHO_TAG));
    }
}

static ucp_ep_h active_eps[MOST_HUBS];
static size_t hub;

static void echo(size_t next) {
    size_t reply;
    void *receive = receive_tag(workers[hub], &reply, sizeof reply, ECHO_TAG);
    finish(workers[hub], send_tag(active_eps[hub], &next, sizeof next, ECHO_TAG));
    finish(workers[hub], receive);
    CHECK(reply == next);
    hub = next;
}

static double time_echoes(long count) {
    double start = now();
    for (long i = 0; i < count; i++) echo(hub);
    return now() - start;
}

static double time_progress(long count) {
    double start = now();
    for (long i = 0; i < count; i++) ucp_worker_progress(workers[hub]);
    return now() - start;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *turns) {
    qsort(turns, TURNS, sizeof *turns, by_value);
    return turns[TURNS / 2];
}

static void time_hubs(double (*batch)(long), const char *name, const char *growth_name,
                      double factor, const char *unit) {
    double times[MOST_HUBS][TURNS], growths[MOST_HUBS][TURNS], whole = point_seconds;
    point_seconds /= 4;
    for (size_t i = 0; i < TURNS * hub_count; i++) {
        size_t turn = i / hub_count, next = (hub + 1) % hub_count;
        times[hub][turn] = seconds_each(batch, 2) * factor;
        growths[hub][turn] = times[hub][turn] / times[0][turn];
        if (batch == time_echoes) echo(next);
        hub = next;
    }
    point_seconds = whole;
    for (size_t i = 0; i < hub_count; i++) report(name, plan.sizes[i], median(times[i]), unit);
    for (size_t i = 1; i < hub_count; i++) report(growth_name, plan.sizes[i], median(growths[i]), "x");
}

static void time_all(void) {
    pin(1);
    for (size_t i = 0; i < hub_count; i++) active_eps[i] = connect_to(workers[i], &shared->echoes[i]);
    for (size_t i = 0; i < hub_count; i++) echo((i + 1) % hub_count);
    rest(point_seconds);
    time_hubs(time_progress, "progress", "progress_growth", 1e9, "ns");
    time_hubs(time_echoes, "latency", "latency_growth", 1e6 / 2, "us");
    echo(hub_count);
}

struct memory {
    double private, shared, kernel, resident;
};

static struct memory memory_now(void) {
    const char *pages = "/proc/self/smaps_rollup";
    return (struct memory){kib_in(pages, "Anonymous:") + kib_in("/proc/self/status", "VmPTE:"),
                           host_kib("Shmem:") / 2, host_kib("Slab:") / 2, kib_in(pages, "Rss:")};
}

static void report_memory(struct memory before, int is_after_bulk) {
    struct memory after = memory_now();
    size_t peers = plan.sizes[hub_count - 1];
    double private = (after.private - before.private) / peers,
           shared = (after.shared - before.shared) / peers,
           kernel = (after.kernel - before.kernel) / peers,
           resident = (after.resident - before.resident) / peers;
    if (!is_after_bulk) {
        report("private", peers, private, "KiB");
        report("shared", peers, shared, "KiB");
        report("kernel", peers, kernel, "KiB");
    }
    report(is_after_bulk ? "bulk_total" : "total", peers, private + shared + kernel, "KiB");
    report(is_after_bulk ? "bulk_resident" : "resident", peers, resident, "KiB");
}

static void be_hubs(size_t most) {
    ucp_context_h context = open_context();
    ucp_ep_h *eps = calloc(most, sizeof *eps);
    struct memory before = {0};
    for (size_t i = 0; i < hub_count; i++) workers[worker_count++] = open_worker(context, &shared->hubs[i]);
    for (size_t i = 0; i < hub_count; i++) {
        meet();
        /* Reading these maps their pages, which are no cost of the library's. */
        for (size_t peer = 0; peer < most; peer++) CHECK(shared->peers[peer].is_written);
        before = memory_now();
        meet();
        for (size_t peer = 0; peer < plan.sizes[i]; peer++)
            greet(workers[i], eps[peer] = connect_to(workers[i], &shared->peers[peer]), 8);
        meet();
        rest(point_seconds);
    }
    meet();
    if (wants(&plan, MEMORY)) report_memory(before, 0);
    shared->stage = TIMING;
    if (wants(&plan, TIME)) time_all();
    shared->stage = TIMED;
    if (wants(&plan, BULK)) {
        exchange_bulk(eps, plan.sizes[hub_count - 1], 1);
        report_memory(before, 1);
    }
    shared->stage = OVER;
}

int main(int argc, char **argv) {
    plan = parse_plan(argv, USAGE, USUAL_COUNTS);
    hub_count = plan.size_count;
    CHECK(hub_count <= MOST_HUBS);
    size_t most = MOST_HUBS;
    for (size_t i = 0; i < hub_count; i++) most = plan.sizes[i] > most ? plan.sizes[i] : most;
    shared = shared_memory(sizeof *shared + most * sizeof *shared->peers);
    CHECK(workers = calloc(most, sizeof *workers));
    raise_descriptor_limit();

    size_t role = 0;
    while (role < PEER_PROCESSES + wants(&plan, TIME) && spawn()) role++;
    if (role < PEER_PROCESSES) be_idle_peers(role, most);
    else if (role == PEER_PROCESSES && wants(&plan, TIME)) be_active_peers();
    else be_hubs(most);
    sleep_until(OVER);
    join_children();
    /* Closing a thousand workers would take stock UCX longer than all the rest. */
    _exit(0);
}
