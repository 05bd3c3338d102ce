/* A peer in another process is killed, stopped, silent, cut off or restarted. Each case runs with an
 * endpoint that asks for UCP_ERR_HANDLING_MODE_PEER, and with one that does not. */
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "pair.h"

#define LONG 300000
#define UNMATCHED 100

static const size_t LENGTHS[] = {8, 20000, LONG};

/* Both processes use side a. */
static pid_t peer;
static int channel, failures, is_full;
static ucp_err_handling_mode_t mode;
static char address[4096], packed_key[4096];
static uint64_t remote;
static ucp_rkey_h rkey;
static ucp_mem_h memh;
static uint8_t *bytes, *exposed;

static struct operation {
    struct seen seen;
    void *request;
    uint8_t *room;
    size_t length;
    /* The peer never completes it; it is a receive, which belongs to no peer until it matches. */
    int is_unanswered, is_receive;
} operations[64];
static size_t started;

static void tell(const void *message, size_t length) {
    CHECK(send(channel, message, length, MSG_NOSIGNAL) == (ssize_t)length);
}

static void hear(void *message, size_t room) {
    CHECK(poll(&(struct pollfd){channel, POLLIN}, 1, 1000 * PATIENCE_SECONDS) == 1);
    CHECK(recv(channel, message, room, 0) > 0);
}

static int has_news(void) {
    return poll(&(struct pollfd){channel, POLLIN}, 1, 0);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Makes progress, or else sleeps until the worker has reason to. */
static void doze(int milliseconds) {
    struct pollfd event = {.events = POLLIN};
    OK(ucp_worker_get_efd(a.worker, &event.fd));
    if (ucp_worker_progress(a.worker) == 0 && ucp_worker_arm(a.worker) == UCS_OK) poll(&event, 1, milliseconds);
}

#define SLEEP_UNTIL(condition) UNTIL(condition, doze(1000 * PATIENCE_SECONDS))

static void count_failure(void *side, ucp_ep_h ep, ucs_status_t status) {
    failures++;
    on_failure(side, ep, status);
}

static ucs_status_t connect_to(const char *to, ucp_ep_h *ep) {
    ucp_ep_params_t params = {
        UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER |
            (mode == UCP_ERR_HANDLING_MODE_PEER ? UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE : 0),
        (const ucp_address_t *)to, .err_mode = mode, .err_handler = {count_failure, &a}};
    return ucp_ep_create(a.worker, &params, ep);
}

static void open_worker(void) {
    open_side(&a, UCP_FEATURE_WAKEUP, (ucp_worker_params_t){0});
    bytes = patterned(LONG, 1), exposed = patterned(LONG + 8, 1);
    ucp_mem_map_params_t params = {
        UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, exposed, LONG + 8};
    OK(ucp_mem_map(a.context, &params, &memh));
}

/* Connects to the other process, which does the same. */
static void meet(void) {
    ucp_address_t *ours;
    void *key;
    size_t length;
    OK(ucp_worker_get_address(a.worker, &ours, &length));
    tell(ours, length), hear(address, sizeof address);
    ucp_worker_release_address(a.worker, ours);
    OK(ucp_rkey_pack(a.context, memh, &key, &length));
    tell(key, length), hear(packed_key, sizeof packed_key);
    ucp_rkey_buffer_release(key);
    tell(&exposed, sizeof exposed), hear(&remote, sizeof remote);
    failures = 0;
    OK(connect_to(address, &a.ep));
    OK(ucp_ep_rkey_unpack(a.ep, packed_key, &rkey));
    void *receive = ucp_tag_recv_nbx(a.worker, NULL, 0, UNMATCHED + 1, ALL_BITS, &PLAIN);
    OK(finish(ucp_tag_send_sync_nbx(a.ep, NULL, 0, UNMATCHED + 1, &PLAIN)));
    OK(finish(receive));
    tell("", 1);
    UNTIL(has_news(), progress());
    hear(&length, 1);
}

static struct operation *next(size_t room) {
    CHECK(started < COUNT(operations));
    operations[started] = (struct operation){.room = room ? malloc(room) : NULL, .length = room};
    return &operations[started++];
}

#define START(room, member, callback, call, ...) \
    ({ \
        struct operation *it = next(room); \
        ucp_request_param_t *param = CALLING(member, callback, &it->seen, UCP_OP_ATTR_FLAG_NO_IMM_CMPL); \
        __VA_ARGS__; \
        it->request = call; \
        CHECK(UCS_PTR_IS_PTR(it->request)); \
        it; \
    })
#define SEND(call, ...) START(0, send, on_done, call, __VA_ARGS__)
#define WAIT_ALL param->op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS, param->flags = UCP_STREAM_RECV_FLAG_WAITALL

static void start_the_unanswered(void) {
    static size_t length;
    SEND(ucp_tag_send_nbx(a.ep, bytes, LONG, UNMATCHED, param))->is_unanswered = 1;
    SEND(ucp_tag_send_sync_nbx(a.ep, bytes, 8, UNMATCHED, param))->is_unanswered = 1;
    START(LARGE, recv_stream, on_length, ucp_stream_recv_nbx(a.ep, it->room, LARGE, &length, param), WAIT_ALL)
        ->is_unanswered = 1;
}

static ucs_status_t fetch_payload(void *arg, const void *header, size_t header_length, void *data,
                                  size_t length, const ucp_am_recv_param_t *attributes) {
    if (!(attributes->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)) return UCS_OK;
    START(length, recv_am, on_length, ucp_am_recv_data_nbx(a.worker, data, it->room, length, param));
    return UCS_INPROGRESS;
}

static void start_everything(void) {
    static uint64_t nothing;
    ucp_am_handler_param_t handler = {
        UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, 1, .cb = fetch_payload};
    OK(ucp_worker_set_am_recv_handler(a.worker, &handler));
    for (size_t i = 0; i < COUNT(LENGTHS); i++) {
        size_t length = LENGTHS[i];
        START(length, recv, on_tag, ucp_tag_recv_nbx(a.worker, it->room, length, i, ALL_BITS, param))->is_receive = 1;
        SEND(ucp_tag_send_nbx(a.ep, bytes, length, i, param));
        SEND(ucp_am_send_nbx(a.ep, 1, NULL, 0, bytes, length, param));
        SEND(ucp_stream_send_nbx(a.ep, bytes, length, param));
        SEND(ucp_put_nbx(a.ep, bytes, length, remote, rkey, param));
        START(length, send, on_done, ucp_get_nbx(a.ep, it->room, length, remote, rkey, param));
    }
    SEND(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &nothing, 1, remote + LONG, rkey, param),
         param->op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE, param->datatype = ucp_dt_make_contig(8));
    SEND(ucp_ep_flush_nbx(a.ep, param));
    SEND(ucp_worker_flush_nbx(a.worker, param));
    start_the_unanswered();
}

/* How many have not ended: of all, or of those that a live peer completes. */
static size_t pending(int all) {
    size_t count = 0;
    for (size_t i = 0; i < started; i++) count += !operations[i].seen.calls && (all || !operations[i].is_unanswered);
    return count;
}

static void await_operations(void) {
    for (size_t i = 0; i < started; i++)
        if (operations[i].is_receive) ucp_request_cancel(a.worker, operations[i].request);
    SLEEP_UNTIL(pending(1) == 0);
    for (int turn = 0; turn < 100; turn++) progress();
    for (; started > 0; started--) {
        struct operation *it = &operations[started - 1];
        CHECK(it->seen.calls == 1 && ucp_request_check_status(it->request) == it->seen.status);
        CHECK(it->seen.status != UCS_OK || (!it->is_unanswered && has_pattern(it->room, it->length, 1)));
        ucp_request_free(it->request);
        free(it->room);
    }
}

/* The child obeys: p is one progress call, s starts everything, and r runs until the next order. */
static void serve(void) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    open_worker();
    meet();
    for (char order;;) {
        tell(&(char){pending(0) == 0}, 1);
        CHECK(recv(channel, &order, 1, 0) == 1);
        if (order == 'p') ucp_worker_progress(a.worker);
        if (order == 's') start_everything();
        while (order == 'r' && !has_news()) doze(1);
    }
}

/* Says whether the peer has nothing left to do. */
static int order(char letter) {
    tell(&letter, 1), hear(&letter, 1);
    return letter;
}

static void start_peer(void) {
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0 && (peer = fork()) >= 0);
    if (peer == 0) {
        dup2(ends[1], 0);
        /* Under valgrind only reading the link gives this program. */
        char program[4096] = {0};
        CHECK(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
        execl(program, "deaths", mode == UCP_ERR_HANDLING_MODE_PEER ? "peer" : "none", NULL);
        _exit(127);
    }
    close(ends[1]);
    channel = ends[0];
    meet();
    hear(ends, 1);
}

static void kill_peer(void) {
    CHECK(kill(peer, SIGKILL) == 0 && waitpid(peer, NULL, 0) == peer);
    close(channel);
}

static ucs_status_t close_endpoint(uint32_t flags) {
    ucp_rkey_destroy(rkey);
    void *close = ucp_ep_close_nbx(a.ep, FLAGS(flags));
    a.ep = NULL;
    if (UCS_PTR_IS_PTR(close)) SLEEP_UNTIL(ucp_request_is_completed(close));
    return finish(close);
}

static void await_failure(ucs_status_t status, double within) {
    double start = now();
    SLEEP_UNTIL(failures);
    CHECK(a.failure == status && (!is_full || now() - start < within));
    await_operations();
    CHECK(failures == 1 && finish(ucp_tag_send_nbx(a.ep, bytes, 8, 0, &PLAIN)) == status);
}

static void a_peer_is_killed_at_each_step(void) {
    for (int steps = 0, is_done = 0; !is_done; steps += 1 + steps / (is_full ? 16 : 1)) {
        start_peer();
        order('s');
        start_everything();
        for (int step = 0; step < steps && !is_done; step++, progress()) is_done = order('p') && pending(0) == 0;
        kill_peer();
        await_failure(UCS_ERR_CONNECTION_RESET, 1);
        CHECK(close_endpoint(0) == UCS_ERR_CONNECTION_RESET);
    }
}

static void the_mode_does_not_change_the_transport(void) {
    start_peer();
    ucp_transport_entry_t entry;
    ucp_ep_attr_t attr = {UCP_EP_ATTR_FIELD_TRANSPORTS, .transports = {&entry, 1, sizeof entry}};
    OK(ucp_ep_query(a.ep, &attr));
    const char *wanted = getenv("UCX_TLS");
    CHECK(!strcmp(entry.device_name, "memory") == (!strncmp(wanted, "sm", 2) || !strncmp(wanted, "all", 3)));
    kill_peer();
    OK(close_endpoint(UCP_EP_CLOSE_FLAG_FORCE));
}

static void a_close_ends_after_the_peer_has_gone(void) {
    start_peer();
    kill_peer();
    start_the_unanswered();
    CHECK(close_endpoint(0) == UCS_ERR_CONNECTION_RESET);
    await_operations();
}

static void stop_peer_in_mid_transfer(void) {
    start_peer();
    order('s');
    start_everything();
    order('p'), progress();
    CHECK(kill(peer, SIGSTOP) == 0 && waitpid(peer, NULL, WUNTRACED) == peer);
}

static void a_stopped_peer_is_waited_for(void) {
    stop_peer_in_mid_transfer();
    for (double end = now() + (is_full && mode == UCP_ERR_HANDLING_MODE_PEER ? 60 : 0.2); now() < end;) doze(100);
    CHECK(failures == 0 && pending(0) > 0 && kill(peer, SIGCONT) == 0);
    tell("r", 1);
    SLEEP_UNTIL(pending(0) == 0);
    for (size_t i = 0; i < started; i++) OK(operations[i].seen.status);
    OK(close_endpoint(UCP_EP_CLOSE_FLAG_FORCE));
    kill_peer();
    await_operations();
}

static void a_close_gives_up_on_a_stopped_peer(void) {
    stop_peer_in_mid_transfer();
    CHECK(close_endpoint(0) == UCS_ERR_TIMED_OUT && failures == 0);
    kill_peer();
    await_operations();
}

static void a_restarted_peer_refuses_its_old_address_and_key(void) {
    start_peer();
    static char old_address[sizeof address], old_key[sizeof packed_key];
    memcpy(old_address, address, sizeof address), memcpy(old_key, packed_key, sizeof packed_key);
    uint64_t old_remote = remote, word;
    kill_peer();
    await_failure(UCS_ERR_CONNECTION_RESET, 1);
    OK(close_endpoint(0));

    start_peer();
    tell("r", 1);
    ucp_ep_h stale;
    ucs_status_t status = connect_to(old_address, &stale);
    if (status == UCS_OK) {
        status = finish(ucp_tag_send_sync_nbx(stale, NULL, 0, 0, &PLAIN));
        OK(finish(ucp_ep_close_nbx(stale, FLAGS(UCP_EP_CLOSE_FLAG_FORCE))));
    }
    CHECK(status == UCS_ERR_UNREACHABLE || status == UCS_ERR_REJECTED);
    ucp_rkey_h key;
    OK(ucp_ep_rkey_unpack(a.ep, old_key, &key));
    CHECK(finish(ucp_get_nbx(a.ep, &word, 8, old_remote, key, &PLAIN)) == UCS_ERR_INVALID_ADDR);
    ucp_rkey_destroy(key);
    OK(finish(ucp_get_nbx(a.ep, &word, 8, remote, rkey, &PLAIN)));
    CHECK(has_pattern(&word, 8, 1));
    OK(close_endpoint(0));
    kill_peer();
}

/* contrib/test-capi has given this process a network of its own. */
static void a_partition_fails_the_endpoint(void) {
    start_peer();
    CHECK(system("nft 'table inet cut { chain c { type filter hook input priority 0; policy drop; }; }'") == 0);
    if (mode == UCP_ERR_HANDLING_MODE_PEER) start_everything();
    await_failure(UCS_ERR_ENDPOINT_TIMEOUT, 36);
    OK(close_endpoint(UCP_EP_CLOSE_FLAG_FORCE));
    CHECK(system("nft delete table inet cut") == 0);
    kill_peer();
}

int main(int argc, char **argv) {
    const char *role = argc > 1 ? argv[1] : "";
    if (!strcmp(role, "peer") || !strcmp(role, "none")) {
        mode = *role == 'p' ? UCP_ERR_HANDLING_MODE_PEER : UCP_ERR_HANDLING_MODE_NONE;
        serve();
    }
    int is_cut = !strcmp(role, "partition");
    is_full = getenv("UCR_TEST_FULL") != NULL;
    setenv("UCX_CLOSE_TIMEOUT", is_full ? "10s" : "200ms", 1);
    if (is_cut && !is_full) {
        setenv("UCX_TCP_KEEPIDLE", "1s", 1), setenv("UCX_TCP_KEEPINTVL", "1s", 1);
        setenv("UCX_TCP_KEEPCNT", "2", 1);
    }
    open_worker();
    for (mode = UCP_ERR_HANDLING_MODE_NONE; mode <= UCP_ERR_HANDLING_MODE_PEER; mode++) {
        if (is_cut) {
            a_partition_fails_the_endpoint();
            continue;
        }
        the_mode_does_not_change_the_transport();
        a_peer_is_killed_at_each_step();
        a_close_ends_after_the_peer_has_gone();
        a_stopped_peer_is_waited_for();
        a_close_gives_up_on_a_stopped_peer();
        a_restarted_peer_refuses_its_old_address_and_key();
        printf("ok in error mode %d\n", mode);
    }
    OK(ucp_mem_unmap(a.context, memh));
    close_pair();
    free(bytes), free(exposed);
    return 0;
}
