/* A client that makes no more progress once a call is complete. What it sent still arrives. */
#include "pair.h"

#define BURST 50

static const size_t LENGTHS[] = {8, 3000, 100000, LARGE};

/* Like `finish`, but only `side` makes progress. */
static ucs_status_t finish_alone(struct side *side, ucs_status_ptr_t request) {
    if (UCS_PTR_IS_PTR(request))
        UNTIL(ucp_request_is_completed(request), ucp_worker_progress(side->worker));
    return finish(request);
}

/* Gives b as little progress as a's request needs, so that as much as possible is left. */
static void complete_at_a(ucs_status_ptr_t request) {
    for (int turn = 0; UCS_PTR_IS_PTR(request) && turn < 100; turn++)
        if (!ucp_request_is_completed(request)) ucp_worker_progress(a.worker);
    OK(finish(request));
}

static void after_a_tag_send(void) {
    for (size_t i = 0; i < 2 * COUNT(LENGTHS); i++) {
        open_pair();
        size_t length = LENGTHS[i / 2];
        uint8_t *sent = patterned(length, 1), *room = malloc(length);
        void *receive = ucp_tag_recv_nbx(b.worker, room, length, 0, 0, &PLAIN);
        complete_at_a((i & 1 ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx)(a.ep, sent, length, 0, &PLAIN));
        memset(sent, 0, length);
        OK(finish_alone(&b, receive));
        CHECK(has_pattern(room, length, 1));
        free(sent), free(room);
        close_pair();
    }
}

static void receive_burst(void) {
    for (uint64_t i = 0, got; i < BURST; i++) {
        OK(finish_alone(&b, ucp_tag_recv_nbx(b.worker, &got, 8, 0, 0, &PLAIN)));
        CHECK(got == i);
    }
}

static void send_burst(void) {
    for (uint64_t i = 0; i < BURST; i++) complete_at_a(ucp_tag_send_nbx(a.ep, &i, 8, 0, &PLAIN));
}

static void after_a_burst(void) {
    open_pair();
    send_burst();
    receive_burst();
}

static void after_a_forced_burst(void) {
    open_pair();
    ucp_request_param_t forced = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    for (uint64_t i = 0; i < BURST; i++)
        UNTIL(ucp_tag_send_nbx(a.ep, &i, 8, 0, &forced) == NULL, progress());
    receive_burst();
}

static void after_a_close(void) {
    open_pair();
    static uint64_t words[BURST];
    for (uint64_t i = 0; i < BURST; i++) {
        words[i] = i;
        void *send = ucp_tag_send_nbx(a.ep, &words[i], 8, 0, &PLAIN);
        if (send) ucp_request_free(send);
    }
    complete_at_a(ucp_ep_close_nbx(a.ep, &PLAIN));
    a.ep = NULL;
    receive_burst();
}

static void after_destroying_the_worker(void) {
    open_pair();
    send_burst();
    close_side(&a);
    receive_burst();
}

static void after_a_receive(void) {
    for (size_t i = 0; i < COUNT(LENGTHS); i++) {
        open_pair();
        uint8_t *sent = patterned(LENGTHS[i], 1), *room = malloc(LENGTHS[i]);
        void *send = ucp_tag_send_sync_nbx(b.ep, sent, LENGTHS[i], 0, &PLAIN);
        complete_at_a(ucp_tag_recv_nbx(a.worker, room, LENGTHS[i], 0, 0, &PLAIN));
        OK(finish_alone(&b, send));
        free(sent), free(room);
        close_pair();
    }
}

static ucs_status_t count_bytes(void *total, const void *header, size_t header_length, void *data,
                                size_t length, const ucp_am_recv_param_t *param) {
    CHECK(has_pattern(data, length, 1));
    *(size_t *)total += length;
    return UCS_OK;
}

static void after_active_messages_and_stream_bytes(void) {
    for (size_t i = 0; i < COUNT(LENGTHS); i++) {
        open_pair();
        size_t length = LENGTHS[i], total = 0, got;
        uint8_t *sent = patterned(length, 1), *room = malloc(length);
        set_handler(1, count_bytes, &total);
        for (int n = 0; n < 2; n++)
            complete_at_a(ucp_am_send_nbx(a.ep, 1, NULL, 0, sent, length, FLAGS(UCP_AM_SEND_FLAG_EAGER)));
        UNTIL(total == 2 * length, ucp_worker_progress(b.worker));
        void *receive = ucp_stream_recv_nbx(b.ep, room, length, &got, FLAGS(UCP_STREAM_RECV_FLAG_WAITALL));
        complete_at_a(ucp_stream_send_nbx(a.ep, sent, length, &PLAIN));
        OK(finish_alone(&b, receive));
        CHECK(has_pattern(room, length, 1));
        free(sent), free(room);
        close_pair();
    }
}

static void after_a_put_or_an_atomic(void) {
    for (size_t i = 0; i < 2 * COUNT(LENGTHS); i++) {
        open_pair();
        size_t length = LENGTHS[i / 2];
        uint8_t *sent = patterned(length, 1), *heap = i & 1 ? malloc(length + 8) : NULL;
        struct region region = open_region(heap, length + 8, UCS_MEMORY_TYPE_HOST);
        uint64_t address = (uintptr_t)region.base, one = 1;
        memset(region.base, 0, length + 8);
        complete_at_a(ucp_put_nbx(a.ep, sent, length, address + 8, region.rkey, &PLAIN));
        UNTIL(has_pattern(region.base + 8, length, 1), ucp_worker_progress(b.worker));
        for (int n = 0; n < BURST; n++)
            complete_at_a(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &one, 1, address, region.rkey,
                                            TYPED(ucp_dt_make_contig(8))));
        UNTIL(*(volatile uint64_t *)region.base == BURST, ucp_worker_progress(b.worker));

        /* Once that is flushed, closing needs nothing of the peer. */
        complete_at_a(ucp_worker_flush_nbx(a.worker, &PLAIN));
        close_region(region);
        OK(finish_alone(&a, ucp_ep_close_nbx(a.ep, &PLAIN)));
        a.ep = NULL;
        free(sent), free(heap);
        close_pair();
    }
}

RUN_TESTS(after_a_tag_send, after_a_burst, after_a_forced_burst, after_a_close,
          after_destroying_the_worker, after_a_receive, after_active_messages_and_stream_bytes,
          after_a_put_or_an_atomic)
