/* Matching with so many exact tags waiting. One thread drives both workers, and the figure is the
 * time of one 8-byte message: its send, its arrival and its receive.
 *
 *   posted       all receives are posted, and then the messages are sent
 *   unexpected   all messages have arrived, and then the receives are posted
 *
 * The second step takes the tags in the order of the first, reversed, and shuffled.
 */
#include "workers.h"

#define USAGE "[posted|unexpected]... [TAGS]..."
#define LAST_TAG UINT64_MAX

static const size_t USUAL_COUNTS[] = {100, 10000, 100000, 0};
static const char *TESTS[] = {"posted", "unexpected"}, *ORDERS[] = {"ordered", "reversed", "shuffled"};

static ucp_worker_h sender, receiver;
static ucp_ep_h ep;
static int is_unexpected;
static size_t tags;
static uint64_t *order;
static struct receive {
    void *request;
    uint64_t payload;
} *receives;

static void complete(void *request) {
    SPIN_UNTIL(!UCS_PTR_IS_PTR(request) || ucp_request_check_status(request) != UCS_INPROGRESS,
               (ucp_worker_progress(receiver), ucp_worker_progress(sender)));
    finish(sender, request);
}

/* Returns once all have arrived, as one more that follows them shows. */
static void send_all(const uint64_t *in_order) {
    for (uint64_t i = 0; i < tags; i++) {
        uint64_t tag = in_order ? in_order[i] : i;
        complete(send_tag(ep, &tag, sizeof tag, tag));
        if (i % 16 == 15) ucp_worker_progress(receiver);
    }
    void *last = receive_tag(receiver, NULL, 0, LAST_TAG);
    complete(send_tag(ep, NULL, 0, LAST_TAG));
    complete(last);
}

static void check_receive(struct receive *receive, uint64_t tag) {
    complete(receive->request);
    CHECK(receive->payload == tag);
}

static void post_receive(struct receive *receive, uint64_t tag) {
    receive->payload = ~tag;
    receive->request = receive_tag(receiver, &receive->payload, sizeof tag, tag);
}

static double batch(long count) {
    double start = now();
    while (count--) {
        for (size_t i = 0; !is_unexpected && i < tags; i++) post_receive(&receives[i], i);
        send_all(is_unexpected ? NULL : order);
        for (size_t i = 0; i < tags; i++) {
            if (is_unexpected) post_receive(&receives[i], order[i]);
            check_receive(&receives[i], is_unexpected ? order[i] : i);
        }
    }
    return now() - start;
}

static void measure(size_t kind) {
    CHECK((order = calloc(tags, sizeof *order)) && (receives = calloc(tags, sizeof *receives)));
    for (size_t i = 0; i < tags; i++) {
        size_t place = !strcmp(ORDERS[kind], "shuffled") ? random() % (i + 1) : i;
        order[i] = order[place];
        order[place] = !strcmp(ORDERS[kind], "reversed") ? tags - 1 - i : i;
    }
    char name[32];
    snprintf(name, sizeof name, "%s_%s", TESTS[is_unexpected], ORDERS[kind]);
    report(name, tags, seconds_each(batch, 1) / tags * 1e9, "ns");
    free(order);
    free(receives);
}

int main(int argc, char **argv) {
    static struct card cards[2];
    struct plan plan = parse_plan(argv, USAGE, USUAL_COUNTS);
    pin(0);
    ucp_context_h context = open_context();
    sender = open_worker(context, &cards[0]);
    receiver = open_worker(context, &cards[1]);
    ep = connect_to(sender, &cards[1]);
    for (is_unexpected = 0; is_unexpected < 2; is_unexpected++)
        for (size_t kind = 0; wants(&plan, is_unexpected) && kind < COUNT(ORDERS); kind++)
            for (size_t i = 0; i < plan.size_count; i++) {
                tags = plan.sizes[i];
                measure(kind);
            }
    complete(ucp_ep_close_nbx(ep, &PLAIN));
    ucp_worker_destroy(sender);
    ucp_worker_destroy(receiver);
    ucp_cleanup(context);
}
