/* What two pinned processes can do on this host with no library between them. Latencies are one-way.
 *
 *   line       the latency of one cache line
 *   ring       the rate of 8-byte messages in a ring with a line for each
 *   copies     the bandwidth from a private buffer through a ring to another, both sides copying
 *   cma        that of cross-memory attach, with each side copying half
 *   tcp_ping   the latency of 8 bytes over loopback
 *   tcp        the bandwidth of a stream there, with the Reno congestion control as in ucr
 */
#include "processes.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/uio.h>

#define USAGE "[line|ring|copies|cma|tcp_ping|tcp]... [SIZE]..."
#define LOAD(word) atomic_load_explicit(&(word), memory_order_acquire)
#define STORE(word, value) atomic_store_explicit(&(word), value, memory_order_release)
#define CELLS 1024
#define SLOTS 16
#define FRAGMENT (32 * KIB)

static const size_t USUAL_SIZES[] = {8 * KIB, 64 * KIB, MIB, 16 * MIB, 0};

/* Each STORE pairs with the other process's LOAD of that word. */
static struct {
    struct { _Alignas(128) atomic_long number; } counters[2];
    struct { _Alignas(64) atomic_long number; long data; } cells[CELLS];
    char slots[SLOTS * FRAGMENT];
    atomic_long arrivals;
    double seconds;
    char *buffers[2];
} *shared;

static int is_leader, connection;
static pid_t peer;
static size_t size;
static char *buffer;
#define OURS shared->counters[is_leader].number
#define THEIRS shared->counters[!is_leader].number

static void line(long count) {
    for (long i = 1; i <= count; i++) {
        if (is_leader) STORE(OURS, i);
        SPIN_UNTIL(LOAD(THEIRS) == i, );
        if (!is_leader) STORE(OURS, i);
    }
}

static void ring(long count) {
    static long done;
    for (long i = 1, freed = 0; i <= count; i++) {
        long number = ++done;
        typeof(*shared->cells) *cell = &shared->cells[number % CELLS];
        if (is_leader) {
            SPIN_UNTIL(i - freed < CELLS, freed = LOAD(THEIRS));
            cell->data = i;
            STORE(cell->number, number);
        } else {
            SPIN_UNTIL(LOAD(cell->number) == number, );
            CHECK(cell->data == i);
            if (i % 64 == 0) STORE(OURS, i);
        }
    }
}

static void copies(long count) {
    size_t stride = size < FRAGMENT ? size : FRAGMENT;
    for (long fragments = 0; count--;)
        for (size_t at = 0; at < size; at += stride) {
            size_t length = size - at < stride ? size - at : stride;
            char *slot = shared->slots + fragments % SLOTS * stride;
            SPIN_UNTIL(LOAD(THEIRS) > fragments - (is_leader ? SLOTS : 0), );
            memcpy(is_leader ? slot : buffer + at, is_leader ? buffer + at : slot, length);
            STORE(OURS, ++fragments);
        }
}

static void cma(long count) {
    size_t at = is_leader ? size / 2 : 0, length = is_leader ? size - at : size / 2;
    struct iovec here = {buffer + at, length}, there = {shared->buffers[!is_leader] + at, length};
    for (long i = 1; i <= count; i++) {
        CHECK((is_leader ? process_vm_writev : process_vm_readv)(peer, &here, 1, &there, 1, 0) == length);
        STORE(OURS, i);
        SPIN_UNTIL(LOAD(THEIRS) >= i, );
    }
}

static void write_all(void) {
    for (ssize_t done = 0, part; done < size; done += part)
        CHECK((part = send(connection, buffer + done, size - done, 0)) > 0);
}

static void read_all(void) {
    size_t done = 0;
    SPIN_UNTIL(done == size, {
        ssize_t part = recv(connection, buffer + done, size - done, MSG_DONTWAIT);
        CHECK(part > 0 || (part < 0 && errno == EAGAIN));
        done += part > 0 ? part : 0;
    });
}

static void tcp_ping(long count) {
    while (count--) {
        if (is_leader) write_all();
        read_all();
        if (!is_leader) write_all();
    }
}

static void tcp(long count) {
    while (count--) is_leader ? write_all() : read_all();
}

static const struct test {
    const char *name;
    void (*run)(long count);
    enum { LATENCY, RATE, BANDWIDTH } figure;
} TESTS[] = {{"line", line, LATENCY}, {"ring", ring, RATE}, {"copies", copies, BANDWIDTH},
             {"cma", cma, BANDWIDTH}, {"tcp_ping", tcp_ping, LATENCY}, {"tcp", tcp, BANDWIDTH}}, *test;

static double batch(long count) {
    OURS = 0;
    BARRIER(shared->arrivals, 2, );
    double start = now();
    test->run(count);
    BARRIER(shared->arrivals, 2, );
    if (is_leader) shared->seconds = now() - start;
    BARRIER(shared->arrivals, 2, );
    return shared->seconds;
}

static void measure(void) {
    CHECK(buffer = shared->buffers[is_leader] = aligned_alloc(4096, (size + 4095) & ~4095ul));
    memset(buffer, 1, size);
    double each = seconds_each(batch, 4);
    free(buffer);
    if (!is_leader) return;
    if (test->figure == LATENCY) report(test->name, size, each / 2 * 1e6, "us");
    if (test->figure == RATE) report(test->name, size, 1e-6 / each, "M/s");
    if (test->figure == BANDWIDTH) report(test->name, size, size / each / MIB, "MiB/s");
}

static int tcp_socket(void) {
    int made = socket(AF_INET, SOCK_STREAM, 0), yes = 1;
    CHECK(!setsockopt(made, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes));
    CHECK(!setsockopt(made, IPPROTO_TCP, TCP_CONGESTION, "reno", 4));
    return made;
}

int main(int argc, char **argv) {
    struct plan plan = parse_plan(argv, USAGE, USUAL_SIZES);
    struct sockaddr_in at = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof at;
    int listener = tcp_socket(), dialled = tcp_socket();
    CHECK(!bind(listener, &at, length) && !listen(listener, 1));
    CHECK(!getsockname(listener, &at, &length) && !connect(dialled, &at, length));
    shared = shared_memory(sizeof *shared);

    is_leader = (peer = spawn()) != 0;
    /* Yama would keep the child from reading its parent. Without Yama this fails, harmlessly. */
    if (is_leader) prctl(PR_SET_PTRACER, peer);
    else peer = getppid();
    CHECK((connection = is_leader ? dialled : accept(listener, NULL, NULL)) >= 0);
    pin(is_leader);
    for (test = TESTS; test < TESTS + COUNT(TESTS); test++) {
        size_t sizes = test->figure == BANDWIDTH ? plan.size_count : 1;
        for (size_t i = 0; wants(&plan, test - TESTS) && i < sizes; i++) {
            size = test->figure == BANDWIDTH ? plan.sizes[i] : 8;
            measure();
        }
    }
    join_children();
}
