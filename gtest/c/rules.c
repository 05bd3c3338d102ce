/* The rules of requests, callbacks and cancelling. Stock UCX passes these too. */
#include "pair.h"

static void send_and_wait(const void *bytes, size_t length, ucp_tag_t tag) {
    OK(finish(ucp_tag_send_nbx(a.ep, bytes, length, tag, &PLAIN)));
}

static void await_unexpected(ucp_tag_t tag) {
    ucp_tag_recv_info_t info;
    UNTIL(ucp_tag_probe_nb(b.worker, tag, ALL_BITS, 0, &info), progress());
}

static void client_bytes_survive_reuse(void) {
    open_pair();
    struct area *first = ucp_tag_recv_nbx(b.worker, NULL, 0, 1, ALL_BITS, &PLAIN);
    CHECK(first->mark == MARK);
    int made = inits, uses = ++first->uses;
    ucp_request_cancel(b.worker, first);
    ucp_request_free(first);
    struct area *second = ucp_tag_recv_nbx(b.worker, NULL, 0, 1, ALL_BITS, &PLAIN);
    CHECK(second == first && second->uses == uses && inits == made);
    ucp_request_cancel(b.worker, second);
    ucp_request_free(second);
}

static void a_send_calls_back_later_or_never(void) {
    open_pair();
    uint8_t *sent = patterned(LARGE, 1), *room = malloc(LARGE);
    for (size_t length = 1; length <= LARGE; length *= 4) {
        struct seen seen = {0};
        void *receive = ucp_tag_recv_nbx(b.worker, room, LARGE, 1, ALL_BITS, &PLAIN);
        void *send = ucp_tag_send_nbx(a.ep, sent, length, 1, CALLING(send, on_done, &seen, 0));
        CHECK(seen.calls == 0);
        OK(finish(send));
        OK(finish(receive));
        CHECK(seen.calls == (send != NULL) && has_pattern(room, length, 1));
    }
    free(sent), free(room);
}

static void no_immediate_completion_always_calls_back(void) {
    open_pair();
    struct seen sent = {0}, got = {0};
    char room[8];
    void *send = ucp_tag_send_nbx(a.ep, "hello", 5, 7,
                                  CALLING(send, on_done, &sent, UCP_OP_ATTR_FLAG_NO_IMM_CMPL));
    CHECK(UCS_PTR_IS_PTR(send));
    OK(finish(send));
    await_unexpected(7);
    void *receive = ucp_tag_recv_nbx(b.worker, room, 8, 0, 0,
                                     CALLING(recv, on_tag, &got, UCP_OP_ATTR_FLAG_NO_IMM_CMPL));
    CHECK(UCS_PTR_IS_PTR(receive) && sent.calls == 1 && got.calls == 1);
    CHECK(got.status == UCS_OK && got.info.sender_tag == 7 && got.info.length == 5);
    OK(finish(receive));
}

static void a_receive_that_is_done_at_once_fills_its_info(void) {
    open_pair();
    struct seen seen = {0};
    ucp_tag_recv_info_t info = {0};
    char room[8];
    send_and_wait("hello", 5, 7);
    await_unexpected(7);
    ucp_request_param_t *param = CALLING(recv, on_tag, &seen, UCP_OP_ATTR_FIELD_RECV_INFO);
    param->recv_info.tag_info = &info;
    CHECK(ucp_tag_recv_nbx(b.worker, room, 8, 0, 0, param) == NULL);
    CHECK(seen.calls == 0 && info.sender_tag == 7 && info.length == 5);
}

static void forced_completion_fails_without_effect(void) {
    open_pair();
    ucp_request_param_t forced = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    uint8_t *sent = patterned(LARGE, 1);
    CHECK(UCS_PTR_STATUS(ucp_tag_send_nbx(a.ep, sent, LARGE, 1, &forced)) == UCS_ERR_NO_RESOURCE);
    /* Far more than a sender's first credit covers. */
    for (uint64_t i = 0, got; i < 2000; i++) {
        UNTIL(ucp_tag_send_nbx(a.ep, &i, 8, 2, &forced) == NULL, progress());
        OK(finish(ucp_tag_recv_nbx(b.worker, &got, 8, 0, 0, &PLAIN)));
        CHECK(got == i);
    }
    free(sent);
}

static void free_silences_and_release_does_not(void) {
    open_pair();
    struct seen freed = {0}, released = {0};
    char first = 0, second = 0;
    ucp_request_free(ucp_tag_recv_nbx(b.worker, &first, 1, 1, ALL_BITS, CALLING(recv, on_tag, &freed, 0)));
    ucp_request_release(
        ucp_tag_recv_nbx(b.worker, &second, 1, 1, ALL_BITS, CALLING(recv, on_tag, &released, 0)));
    send_and_wait("x", 1, 1);
    send_and_wait("y", 1, 1);
    UNTIL(released.calls == 1, progress());
    CHECK(freed.calls == 0 && first == 'x' && second == 'y');
}

static void cancel_ends_only_an_unmatched_receive(void) {
    open_pair();
    struct seen seen = {0};
    uint8_t *sent = patterned(LARGE, 1), *room = malloc(LARGE);
    void *receive = ucp_tag_recv_nbx(b.worker, room, 8, 1, ALL_BITS, CALLING(recv, on_tag, &seen, 0));
    ucp_request_cancel(b.worker, receive);
    CHECK(seen.calls == 1 && seen.status == UCS_ERR_CANCELED);
    ucp_request_cancel(b.worker, receive);
    CHECK(finish(receive) == UCS_ERR_CANCELED && seen.calls == 1);

    void *send = ucp_tag_send_nbx(a.ep, sent, LARGE, 1, &PLAIN);
    await_unexpected(1);
    ucp_request_cancel(a.worker, send);
    receive = ucp_tag_recv_nbx(b.worker, room, LARGE, 1, ALL_BITS,
                               CALLING(recv, on_tag, &seen, UCP_OP_ATTR_FLAG_NO_IMM_CMPL));
    ucp_request_cancel(b.worker, receive);
    OK(finish(receive));
    OK(finish(send));
    CHECK(seen.calls == 2 && has_pattern(room, LARGE, 1));
    free(sent), free(room);
}

static void truncation_reports_the_senders_tag_and_length(void) {
    open_pair();
    uint8_t *sent = patterned(LARGE, 1);
    for (size_t length = 64; length <= LARGE; length *= 16) {
        struct seen seen = {0};
        uint8_t room[17] = {[16] = 0x77};
        void *receive = ucp_tag_recv_nbx(b.worker, room, 16, 0, 0, CALLING(recv, on_tag, &seen, 0));
        send_and_wait(sent, length, 9);
        CHECK(finish(receive) == UCS_ERR_MESSAGE_TRUNCATED && room[16] == 0x77);
        CHECK(seen.info.sender_tag == 9 && seen.info.length == length);
    }
    free(sent);
}

/* As MPI_Recv does, it ignores what the call returns. */
static void the_callers_own_request_is_always_filled(void) {
    open_pair();
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(b.context, &attr));
    uint8_t *memory = malloc(attr.request_size + 8), room[8];
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST,
                                 .request = memory + 8 + attr.request_size};
    for (int i = 0; i < 4; i++) {
        size_t length = i & 1 ? 12 : 5;
        ucp_tag_recv_info_t info;
        memset(memory, 0xff, attr.request_size + 8);
        if (i & 2) send_and_wait("twelve bytes", length, 3), await_unexpected(3);
        ucp_tag_recv_nbx(b.worker, room, 8, 3, ALL_BITS, &param);
        if (!(i & 2)) send_and_wait("twelve bytes", length, 3);
        UNTIL(ucp_request_test(param.request, &info) != UCS_INPROGRESS, progress());
        CHECK(ucp_request_check_status(param.request) == (i & 1 ? UCS_ERR_MESSAGE_TRUNCATED : UCS_OK));
        CHECK(info.sender_tag == 3 && info.length == length);
    }
    free(memory);
}

static int bounces;

static void bounce(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *data) {
    struct side *side = data;
    CHECK(status == UCS_OK && ucp_request_check_status(request) == UCS_OK);
    ucp_request_free(request);
    if (++bounces < 99) ucp_tag_recv_nbx(side->worker, NULL, 0, 0, 0, CALLING(recv, bounce, side, 0));
    void *send = bounces < 100 ? ucp_tag_send_nbx(side->ep, NULL, 0, 0, &PLAIN) : NULL;
    if (send) ucp_request_free(send);
}

static void callbacks_free_receive_and_send_in_every_thread_mode(void) {
    for (int mode = UCS_THREAD_MODE_SINGLE; mode <= UCS_THREAD_MODE_MULTI; mode++) {
        open_pair_with(0, (ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_THREAD_MODE, mode});
        bounces = 0;
        ucp_tag_recv_nbx(a.worker, NULL, 0, 0, 0, CALLING(recv, bounce, &a, 0));
        ucp_tag_recv_nbx(b.worker, NULL, 0, 0, 0, CALLING(recv, bounce, &b, 0));
        send_and_wait(NULL, 0, 0);
        UNTIL(bounces == 100, progress());
        close_pair();
    }
}

static void a_synchronous_send_waits_for_its_receive(void) {
    open_pair();
    char room;
    ucp_tag_recv_info_t info;
    void *send = ucp_tag_send_sync_nbx(a.ep, "s", 1, 4, &PLAIN);
    await_unexpected(4);
    ucp_tag_message_h message = ucp_tag_probe_nb(b.worker, 4, ALL_BITS, 1, &info);
    CHECK(message && !ucp_tag_probe_nb(b.worker, 4, ALL_BITS, 0, &info));
    for (int i = 0; i < 100; i++) progress();
    CHECK(!ucp_request_is_completed(send));
    OK(finish(ucp_tag_msg_recv_nbx(b.worker, &room, 1, message, &PLAIN)));
    OK(finish(send));
    CHECK(room == 's');
}

static struct seen old;

static void on_old_tag(void *request, ucs_status_t status, ucp_tag_recv_info_t *info) {
    on_tag(request, status, info, &old);
}

static void an_old_receive_always_returns_a_request(void) {
    open_pair();
    uint32_t sent[2] = {1, 2}, room[2];
    OK(finish(ucp_tag_send_nb(a.ep, sent, 2, ucp_dt_make_contig(4), 5, NULL)));
    await_unexpected(5);
    void *receive = ucp_tag_recv_nb(b.worker, room, 2, ucp_dt_make_contig(4), 0, 0, on_old_tag);
    CHECK(UCS_PTR_IS_PTR(receive) && old.calls == 1 && old.info.length == 8 && room[1] == 2);
    OK(finish(receive));
}

static void progress_returns_zero_when_idle(void) {
    open_pair();
    UNTIL(ucp_worker_progress(a.worker) + ucp_worker_progress(b.worker) == 0, (void)0);
}

static void deliberate_differences(void) {
    open_pair();
    char room[4];
    size_t length;
    void *receive = ucp_stream_recv_nbx(b.ep, room, 4, &length, &PLAIN);
    ucp_request_cancel(b.worker, receive);
    CHECK(ucp_request_check_status(receive) == (is_ucr ? UCS_ERR_CANCELED : UCS_INPROGRESS));
    OK(finish(ucp_stream_send_nbx(a.ep, "four", 4, &PLAIN)));
    finish(receive);

    ucp_request_param_t forced = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    if (is_ucr) {
        receive = ucp_tag_recv_nbx(b.worker, room, 4, 0, 0, &forced);
        CHECK(UCS_PTR_STATUS(receive) == UCS_ERR_NO_RESOURCE);
    }

    void *close = ucp_ep_close_nbx(a.ep, FLAGS(UCP_EP_CLOSE_FLAG_FORCE));
    CHECK(finish(close) == (is_ucr ? UCS_OK : UCS_ERR_INVALID_PARAM));
    if (is_ucr) a.ep = NULL;
}

RUN_TESTS(client_bytes_survive_reuse, a_send_calls_back_later_or_never,
          no_immediate_completion_always_calls_back, a_receive_that_is_done_at_once_fills_its_info,
          forced_completion_fails_without_effect, free_silences_and_release_does_not,
          cancel_ends_only_an_unmatched_receive, truncation_reports_the_senders_tag_and_length,
          the_callers_own_request_is_always_filled,
          callbacks_free_receive_and_send_in_every_thread_mode,
          a_synchronous_send_waits_for_its_receive, an_old_receive_always_returns_a_request,
          progress_returns_zero_when_idle, deliberate_differences)
