/* Settings, queries, listeners, failures, sleeping and threads. */
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "pair.h"

static void exchange(void) {
    char room[4];
    void *receive = ucp_tag_recv_nbx(b.worker, room, 4, 0, 0, &PLAIN);
    OK(finish(ucp_tag_send_nbx(a.ep, "ping", 4, 0, &PLAIN)));
    OK(finish(receive));
    CHECK(memcmp(room, "ping", 4) == 0);
}

static void settings_are_read_changed_and_printed(void) {
    ucp_config_t *config;
    setenv("CLIENT_UCX_MAX_RNDV_RAILS", "3", 1);
    setenv("UCX_MAX_RNDV_RAILS", "4", 1);
    setenv("UCX_IB_SL", "4", 1);
    setenv("UCX_TCP_KEEPCNT", "4", 1);
    char path[] = "/tmp/ucr-conf-XXXXXX";
    int file = mkstemp(path);
    dprintf(file, "CLIENT_UCX_IB_SL=5\r\nUCX_TCP_KEEPCNT=5\r\nUCX_RC_RETRY_COUNT = 5 ; x\r\n");
    OK(ucp_config_read("CLIENT", path, &config));
    ucp_config_t *other;
    dprintf(file, "no setting\n");
    CHECK(ucp_config_read(NULL, path, &other) == UCS_ERR_INVALID_PARAM);
    CHECK(close(file) == 0 && unlink(path) == 0);
    OK(ucp_config_read(NULL, path, &other));
    ucp_config_release(other);
    CHECK(!unsetenv("UCX_MAX_RNDV_RAILS") && !unsetenv("UCX_IB_SL") && !unsetenv("UCX_TCP_KEEPCNT"));
    OK(ucp_config_modify(config, "PROTO_ENABLE", "y"));
    CHECK(ucp_config_modify(config, "RNDV_THRESH", "much") == UCS_ERR_INVALID_PARAM);
    char *text;
    size_t length;
    FILE *stream = open_memstream(&text, &length);
    ucp_config_print(config, stream, NULL, UCS_CONFIG_PRINT_CONFIG);
    fclose(stream);
    CHECK(strstr(text, "UCX_MAX_RNDV_RAILS=3\n") && strstr(text, "UCX_PROTO_ENABLE=y\n"));
    CHECK(strstr(text, "UCX_IB_SL=5\n") && strstr(text, "UCX_TCP_KEEPCNT=4\n"));
    CHECK(strstr(text, "UCX_RC_RETRY_COUNT=5\n"));
    for (char *line = text; *line; line = strchr(line, '\n') + 1) CHECK(!strncmp(line, "UCX_", 4));
    free(text);
    ucp_config_release(config);
}

static void resources_and_lanes_are_described(void) {
    open_pair();
    char *text = context_info(a.context), transport[64], device[64];
    int resources = 0;
    /* The format with which Open MPI scans each line. */
    for (char *line = strtok(text, "\n"); line; line = strtok(NULL, "\n"))
        resources += sscanf(line, "# resource %*d : md %*d dev %*d flags -- %63[^/ \n\r]/%63[^/ \n\r]",
                            transport, device) == 2;
    CHECK(resources >= 2);
    free(text);

    ucp_transport_entry_t entries[8];
    ucp_ep_attr_t attr = {UCP_EP_ATTR_FIELD_TRANSPORTS, .transports = {entries, 8, sizeof *entries}};
    OK(ucp_ep_query(a.ep, &attr));
    CHECK(attr.transports.num_entries >= 1);
    CHECK(!strcmp(entries[0].device_name, "lo") == !strncmp(getenv("UCX_TLS"), "tcp", 3));
    ucp_ep_evaluate_perf_attr_t quick = {1}, slow = {1};
    OK(ucp_ep_evaluate_perf(a.ep, &(ucp_ep_evaluate_perf_param_t){1, 8}, &quick));
    OK(ucp_ep_evaluate_perf(a.ep, &(ucp_ep_evaluate_perf_param_t){1, LARGE}, &slow));
    CHECK(0 < quick.estimated_time && quick.estimated_time < slow.estimated_time);
}

static void a_network_address_reaches_only_the_network(void) {
    char *transports = strdup(getenv("UCX_TLS"));
    setenv("UCX_TLS", "sm,tcp", 1);
    open_side(&a, 0, (ucp_worker_params_t){0});
    open_side(&b, 0, (ucp_worker_params_t){0});
    setenv("UCX_TLS", transports, 1);
    free(transports);
    ucp_worker_attr_t worker = {UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
                                .address_flags = UCP_WORKER_ADDRESS_FLAG_NET_ONLY};
    OK(ucp_worker_query(b.worker, &worker));
    ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, worker.address};
    OK(ucp_ep_create(a.worker, &params, &a.ep));
    ucp_worker_release_address(b.worker, worker.address);
    exchange();
    ucp_transport_entry_t entry;
    ucp_ep_attr_t attr = {UCP_EP_ATTR_FIELD_TRANSPORTS, .transports = {&entry, 1, sizeof entry}};
    OK(ucp_ep_query(a.ep, &attr));
    CHECK(strcmp(entry.transport_name, "tcp") == 0);
}

static void on_request(ucp_conn_request_h request, void *place) {
    *(ucp_conn_request_h *)place = request;
}

/* As NIXL does. */
static void close_by_force(void *side, ucp_ep_h ep, ucs_status_t status) {
    on_failure(side, ep, status);
    CHECK(ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FORCE) == NULL);
    ((struct side *)side)->ep = NULL;
}

static void a_listener_rejects_and_accepts(void) {
    open_side(&a, 0, (ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_CLIENT_ID, .client_id = 77});
    open_side(&b, 0, (ucp_worker_params_t){0});
    struct sockaddr_in any_port = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    ucp_conn_request_h request = NULL;
    ucp_listener_h listener;
    ucp_listener_params_t params = {
        UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        {(struct sockaddr *)&any_port, sizeof any_port}, .conn_handler = {on_request, &request}};
    OK(ucp_listener_create(b.worker, &params, &listener));
    ucp_listener_attr_t bound = {UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    OK(ucp_listener_query(listener, &bound));
    ucp_ep_params_t client = {
        UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID,
        .sockaddr = {(struct sockaddr *)&bound.sockaddr, sizeof bound.sockaddr},
        .err_handler = {close_by_force, &a}};

    OK(ucp_ep_create(a.worker, &client, &a.ep));
    UNTIL(request, progress());
    OK(ucp_listener_reject(listener, request));
    UNTIL(a.failure == UCS_ERR_REJECTED, progress());

    request = NULL;
    OK(ucp_ep_create(a.worker, &client, &a.ep));
    UNTIL(request, progress());
    ucp_conn_request_attr_t asker = {3};
    ucp_ep_attr_t ours = {UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
    OK(ucp_conn_request_query(request, &asker));
    OK(ucp_ep_query(a.ep, &ours));
    CHECK(asker.client_id == 77 && !memcmp(&asker.client_address, &ours.local_sockaddr, sizeof any_port));
    ucp_ep_params_t server = {UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request};
    OK(ucp_ep_create(b.worker, &server, &b.ep));
    ucp_listener_destroy(listener);
    exchange();
    OK(finish(ucp_ep_close_nbx(b.ep, &PLAIN)));
    b.ep = NULL;
    UNTIL(a.failure == UCS_ERR_CONNECTION_RESET, progress());
}

static void a_peer_that_ends_fails_its_endpoint(void) {
    open_pair();
    struct seen seen = {0};
    ucp_tag_recv_info_t info;
    void *send = ucp_tag_send_sync_nbx(a.ep, "x", 1, 0, CALLING(send, on_done, &seen, 0));
    UNTIL(ucp_tag_probe_nb(b.worker, 0, 0, 0, &info), progress());
    close_side(&b);
    CHECK(finish(send) == UCS_ERR_CONNECTION_RESET && seen.calls == 1);
    UNTIL(a.failure == UCS_ERR_CONNECTION_RESET, progress());
    CHECK(finish(ucp_tag_send_nbx(a.ep, "x", 1, 0, &PLAIN)) == UCS_ERR_CONNECTION_RESET);
}

static void a_message_or_a_signal_ends_a_sleep(void) {
    open_pair_with(UCP_FEATURE_WAKEUP, (ucp_worker_params_t){0});
    struct pollfd event = {.events = POLLIN};
    OK(ucp_worker_get_efd(b.worker, &event.fd));
    UNTIL(ucp_worker_arm(b.worker) == UCS_OK, progress());
    void *send = ucp_tag_send_nbx(a.ep, NULL, 0, 0, &PLAIN);
    UNTIL(poll(&event, 1, 0) == 1, ucp_worker_progress(a.worker));
    OK(finish(ucp_tag_recv_nbx(b.worker, NULL, 0, 0, 0, &PLAIN)));
    OK(finish(send));
    UNTIL(ucp_worker_arm(b.worker) == UCS_OK, progress());
    OK(ucp_worker_signal(b.worker));
    CHECK(poll(&event, 1, 0) == 1 && ucp_worker_arm(b.worker) == UCS_ERR_BUSY);
    OK(ucp_worker_signal(b.worker));
    OK(ucp_worker_wait(b.worker));
}

static atomic_int is_over;

static void *drive(void *worker) {
    while (!is_over)
        if (ucp_worker_progress(worker) == 0 && !is_over) OK(ucp_worker_wait(worker));
    return NULL;
}

static void await_others(void *request) {
    if (request == NULL) return;
    CHECK(UCS_PTR_IS_PTR(request));
    struct timespec pause = {.tv_nsec = 50000};
    UNTIL(ucp_request_is_completed(request), nanosleep(&pause, NULL));
    OK(ucp_request_check_status(request));
    ucp_request_free(request);
}

static void *converse(void *number) {
    uintptr_t tag = (uintptr_t)number;
    uint8_t *sent = patterned(300000, tag), *room = malloc(300000);
    for (int i = 0; i < 40; i++) {
        size_t length = i % 8 ? 8 + i : 300000;
        memset(room, 0, length);
        void *send = ucp_tag_send_nbx(a.ep, sent, length, tag, &PLAIN);
        await_others(ucp_tag_recv_nbx(b.worker, room, length, tag, ALL_BITS, &PLAIN));
        await_others(send);
        CHECK(has_pattern(room, length, tag));
    }
    free(sent), free(room);
    return NULL;
}

static void threads_share_workers_whose_drivers_sleep(void) {
    open_pair_with(UCP_FEATURE_WAKEUP,
                   (ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_THREAD_MODE, UCS_THREAD_MODE_MULTI});
    pthread_t drivers[2], talkers[4];
    for (int i = 0; i < 2; i++) CHECK(!pthread_create(&drivers[i], NULL, drive, i ? a.worker : b.worker));
    for (uintptr_t i = 0; i < 4; i++) CHECK(!pthread_create(&talkers[i], NULL, converse, (void *)i));
    for (int i = 0; i < 4; i++) pthread_join(talkers[i], NULL);
    is_over = 1;
    OK(ucp_worker_signal(a.worker));
    OK(ucp_worker_signal(b.worker));
    for (int i = 0; i < 2; i++) pthread_join(drivers[i], NULL);
}

/* This thread plays both the sleeper, which has armed, and the one that then uses the worker. */
static void another_thread_s_calls_do_not_lose_a_sleeper_s_wakeup(void) {
    open_pair_with(UCP_FEATURE_WAKEUP,
                   (ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_THREAD_MODE, UCS_THREAD_MODE_MULTI});
    struct pollfd event = {.events = POLLIN};
    OK(ucp_worker_get_efd(b.worker, &event.fd));
    for (int round = 0; round < 20; round++) {
        UNTIL(ucp_worker_arm(b.worker) == UCS_OK, progress());
        for (int i = 0; i < 100; i++) ucp_worker_progress(b.worker);
        void *send = ucp_tag_send_nbx(a.ep, NULL, 0, 0, &PLAIN);
        UNTIL(poll(&event, 1, 0) == 1, ucp_worker_progress(a.worker));
        OK(finish(ucp_tag_recv_nbx(b.worker, NULL, 0, 0, 0, &PLAIN)));
        OK(finish(send));
    }
}

RUN_TESTS(settings_are_read_changed_and_printed, resources_and_lanes_are_described,
          a_network_address_reaches_only_the_network, a_listener_rejects_and_accepts,
          a_peer_that_ends_fails_its_endpoint, a_message_or_a_signal_ends_a_sleep,
          threads_share_workers_whose_drivers_sleep,
          another_thread_s_calls_do_not_lose_a_sleeper_s_wakeup)
