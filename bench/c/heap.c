/* Tagged messages as an application sends them: from malloc'ed buffers that are rewritten for each
 * message, to buffers of which every byte is then read and checked. That work is timed too.
 *
 *   pingpong   one message at a time, there and back: the latency of one way
 *   exchange   both sides send one message at once: the time of the step
 *   stream     a window of messages one way: the bandwidth
 *   duplex     a window each way: the sum of the two bandwidths
 */
#include "workers.h"

#define USAGE "[pingpong|exchange|stream|duplex]... [SIZE]..."
#define MOST_IN_FLIGHT 32
enum { DATA_TAG = 1, DONE_TAG };

static const size_t USUAL_SIZES[] = {
    8, 27, 64, 100, 256, 777, KIB, 2 * KIB, 3001, 4 * KIB, 8 * KIB, 12345, 16 * KIB, 32 * KIB,
    50001, 64 * KIB, 128 * KIB, 200003, 256 * KIB, 512 * KIB, MIB, 1500007, 4 * MIB, 16 * MIB + 1,
    64 * MIB, 0};

static struct {
    struct card cards[2];
    atomic_long arrivals;
    double seconds;
} *shared;

struct slot {
    uint64_t *words;
    void *request;
};

static int is_leader, window;
static size_t size;
static ucp_worker_h worker;
static ucp_ep_h ep;
static struct slot sends[MOST_IN_FLIGHT], receives[MOST_IN_FLIGHT];
/* Messages so far. Each has bytes of its own. */
static uint64_t sent, received;

static uint64_t first_word(uint64_t message) {
    return message * 0x9e3779b97f4a7c15;
}

static void rewrite(uint64_t *words, uint64_t first) {
    size_t whole = size / 8;
    for (size_t i = 0; i < whole; i++) words[i] = first + i;
    for (size_t i = whole * 8; i < size; i++) ((uint8_t *)words)[i] = first + i;
}

static int is_intact(const uint64_t *words, uint64_t first) {
    size_t whole = size / 8;
    uint64_t wrong = 0;
    for (size_t i = 0; i < whole; i++) wrong |= words[i] ^ (first + i);
    for (size_t i = whole * 8; i < size; i++) wrong |= ((uint8_t *)words)[i] ^ (uint8_t)(first + i);
    return !wrong;
}

static void finish_send(struct slot *slot) {
    finish(worker, slot->request);
    slot->request = NULL;
}

static void start_send(struct slot *slot) {
    finish_send(slot);
    rewrite(slot->words, first_word(++sent));
    slot->request = send_tag(ep, slot->words, size, DATA_TAG);
}

static void start_receive(struct slot *slot) {
    slot->request = receive_tag(worker, slot->words, size, DATA_TAG);
}

static void finish_receive(struct slot *slot) {
    finish(worker, slot->request);
    CHECK(is_intact(slot->words, first_word(++received)));
}

static void pingpong(long count) {
    for (long i = 0; i < count; i++) {
        start_receive(receives);
        if (!is_leader) finish_receive(receives);
        start_send(sends);
        finish_send(sends);
        if (is_leader) finish_receive(receives);
    }
}

static void exchange(long count) {
    for (long i = 0; i < count; i++) {
        start_receive(receives);
        start_send(sends);
        finish_send(sends);
        finish_receive(receives);
    }
}

/* A buffer is used again as soon as it is free. Sends lead receives by a window, less one. */
static void slide(long count, int does_send, int does_receive) {
    for (int i = 0; does_receive && i < window && i < count; i++) start_receive(&receives[i]);
    for (long i = 0, at = 0; i < count + window - 1; i++) {
        if (does_send && i < count) start_send(&sends[at]);
        at = at + 1 == window ? 0 : at + 1;
        if (does_receive && i >= window - 1) {
            finish_receive(&receives[at]);
            if (i + 1 < count) start_receive(&receives[at]);
        }
    }
    for (int i = 0; i < window; i++) finish_send(&sends[i]);
    finish(worker, is_leader ? receive_tag(worker, NULL, 0, DONE_TAG) : send_tag(ep, NULL, 0, DONE_TAG));
}

static void stream(long count) {
    slide(count, is_leader, !is_leader);
}

static void duplex(long count) {
    slide(count, 1, 1);
}

static const struct test {
    const char *name;
    void (*run)(long count);
    /* The messages that the figure counts in one iteration. */
    int messages;
    int is_windowed;
} TESTS[] = {{"pingpong", pingpong, 2, 0}, {"exchange", exchange, 1, 0},
             {"stream", stream, 1, 1}, {"duplex", duplex, 2, 1}}, *test;

static void barrier(void) {
    BARRIER(shared->arrivals, 2, ucp_worker_progress(worker));
}

static double batch(long count) {
    barrier();
    double start = now();
    test->run(count);
    if (is_leader) shared->seconds = now() - start;
    barrier();
    return shared->seconds;
}

static void measure(void) {
    window = test->is_windowed ? window_for(size, MOST_IN_FLIGHT) : 1;
    for (int i = 0; i < window; i++)
        CHECK((sends[i].words = malloc(size)) && (receives[i].words = malloc(size)));
    double each = seconds_each(batch, 2 * window) / test->messages;
    if (is_leader && test->is_windowed) report(test->name, size, size / each / MIB, "MiB/s");
    if (is_leader && !test->is_windowed) report(test->name, size, each * 1e6, "us");
    for (int i = 0; i < window; i++) {
        free(sends[i].words);
        free(receives[i].words);
    }
}

int main(int argc, char **argv) {
    struct plan plan = parse_plan(argv, USAGE, USUAL_SIZES);
    shared = shared_memory(sizeof *shared);
    is_leader = spawn() != 0;
    pin(is_leader);
    ucp_context_h context = open_context();
    worker = open_worker(context, &shared->cards[is_leader]);
    ep = connect_to(worker, &shared->cards[!is_leader]);

    for (test = TESTS; test < TESTS + COUNT(TESTS); test++)
        for (size_t i = 0; wants(&plan, test - TESTS) && i < plan.size_count; i++) {
            size = plan.sizes[i];
            measure();
        }

    finish(worker, ucp_ep_close_nbx(ep, &PLAIN));
    barrier();
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    join_children();
}
