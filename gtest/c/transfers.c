/* Datatypes, active messages, streams and remote memory. */
#include "pair.h"

static int starts, finishes;

/* A generic datatype whose bytes lie two apart. */
struct spread {
    uint8_t *base;
    size_t count;
};

static void *start_unpack(void *context, void *buffer, size_t count) {
    struct spread *state = malloc(sizeof *state);
    *state = (struct spread){buffer, count};
    starts++;
    return state;
}

static void *start_pack(void *context, const void *buffer, size_t count) {
    return start_unpack(context, (void *)buffer, count);
}

static size_t packed_size(void *state) {
    return ((struct spread *)state)->count;
}

static size_t pack(void *opaque, size_t offset, void *out, size_t room) {
    struct spread *state = opaque;
    size_t length = room > 1000 ? 1000 : room;
    if (length > state->count - offset) length = state->count - offset;
    for (size_t i = 0; i < length; i++) ((uint8_t *)out)[i] = state->base[2 * (offset + i)];
    return length;
}

static ucs_status_t unpack(void *opaque, size_t offset, const void *in, size_t length) {
    struct spread *state = opaque;
    CHECK(offset + length <= state->count);
    for (size_t i = 0; i < length; i++) state->base[2 * (offset + i)] = ((const uint8_t *)in)[i];
    return UCS_OK;
}

static void end(void *state) {
    free(state);
    finishes++;
}

static void layouts_differ_between_the_sides(void) {
    open_pair();
    ucp_datatype_t spread;
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, end};
    OK(ucp_dt_create_generic(&ops, NULL, &spread));
    memset(&ops, 0, sizeof ops);
    for (size_t length = 3; length < LARGE; length *= 30) {
        uint8_t *sent = patterned(length, 2), *wide = malloc(2 * length), *back = calloc(1, length);
        ucp_dt_iov_t list[] = {{back, 1}, {NULL, 0}, {back + 1, length - 1}};
        void *receive = ucp_tag_recv_nbx(b.worker, wide, length, 0, 0, TYPED(spread));
        OK(finish(ucp_tag_send_nbx(a.ep, sent, length, 0, &PLAIN)));
        OK(finish(receive));
        receive = ucp_tag_recv_nbx(a.worker, list, 3, 0, 0, TYPED(ucp_dt_make_iov()));
        OK(finish(ucp_tag_send_nbx(b.ep, wide, length, 0, TYPED(spread))));
        OK(finish(receive));
        CHECK(has_pattern(back, length, 2));
        ucp_datatype_attr_t attr = {.field_mask = 7, .buffer = wide, .count = length};
        OK(ucp_dt_query(spread, &attr));
        CHECK(attr.packed_size == length);
        free(sent), free(wide), free(back);
    }
    void *receive = ucp_tag_recv_nbx(b.worker, NULL, 0, 0, 0, TYPED(spread));
    ucp_dt_destroy(spread);
    ucp_dt_destroy(ucp_dt_make_contig(4));
    ucp_request_cancel(b.worker, receive);
    CHECK(finish(receive) == UCS_ERR_CANCELED && starts == finishes);
}

struct kept {
    int count;
    void *data;
    size_t length, header_length;
    ucp_am_recv_param_t param;
};

static ucs_status_t keep(void *arg, const void *header, size_t header_length, void *data,
                         size_t length, const ucp_am_recv_param_t *param) {
    struct kept *kept = arg;
    CHECK(has_pattern(header, header_length, 3));
    *kept = (struct kept){kept->count + 1, data, length, header_length, *param};
    return UCS_INPROGRESS;
}

static ucs_status_t old_handler(void *count, void *data, size_t length, ucp_ep_h reply, unsigned flags) {
    CHECK(length == LARGE && has_pattern(data, length, 4) && reply == b.ep);
    ++*(int *)count;
    return UCS_OK;
}

static void active_messages_are_kept_and_received(void) {
    open_pair_with(0, (ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, .am_alignment = 256});
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    OK(ucp_worker_query(a.worker, &attr));
    /* MPICH counts on this much. */
    CHECK(attr.max_am_header >= 8000);
    size_t most = attr.max_am_header;
    uint8_t *header = patterned(most + 1, 3), *sent = patterned(LARGE, 4), *room = malloc(LARGE);
    struct kept kept = {0};
    set_handler(9, keep, &kept);
    CHECK(UCS_PTR_STATUS(ucp_am_send_nbx(a.ep, 9, header, most + 1, NULL, 0, &PLAIN)) ==
          UCS_ERR_INVALID_PARAM);

    OK(finish(ucp_am_send_nbx(a.ep, 9, header, most, sent, 100, FLAGS(UCP_AM_SEND_FLAG_EAGER))));
    UNTIL(kept.count == 1, progress());
    struct kept first = kept;
    CHECK(first.param.recv_attr == UCP_AM_RECV_ATTR_FLAG_DATA && first.header_length == most);
    OK(finish(ucp_am_send_nbx(a.ep, 9, NULL, 0, NULL, 0, FLAGS(UCP_AM_SEND_FLAG_REPLY))));
    UNTIL(kept.count == 2, progress());
    CHECK(kept.param.reply_ep == b.ep && kept.length == 0);
    CHECK((uintptr_t)first.data % 256 == 0 && has_pattern(first.data, 100, 4));
    ucp_am_data_release(b.worker, kept.data);
    CHECK(ucp_am_recv_data_nbx(b.worker, first.data, room, 100, &PLAIN) == NULL);
    CHECK(has_pattern(room, 100, 4));

    for (size_t length = 4; length <= LARGE; length *= 1024) {
        struct seen seen = {0};
        void *send = ucp_am_send_nbx(a.ep, 9, header, 8, sent, length, FLAGS(UCP_AM_SEND_FLAG_RNDV));
        UNTIL(kept.length == length, progress());
        CHECK(kept.param.recv_attr == UCP_AM_RECV_ATTR_FLAG_RNDV);
        memset(room, 0, length);
        void *receive = ucp_am_recv_data_nbx(b.worker, kept.data, room, LARGE,
                                             CALLING(recv_am, on_length, &seen, 0));
        CHECK(UCS_PTR_IS_PTR(receive) && seen.calls == 0);
        OK(finish(receive));
        OK(finish(send));
        CHECK(seen.calls == 1 && seen.info.length == length && has_pattern(room, length, 4));
    }

    int calls = 0;
    OK(ucp_worker_set_am_handler(b.worker, 0, old_handler, &calls, UCP_AM_FLAG_WHOLE_MSG));
    OK(finish(ucp_am_send_nb(a.ep, 0, sent, LARGE, ucp_dt_make_contig(1), NULL, UCP_AM_SEND_FLAG_REPLY)));
    UNTIL(calls == 1, progress());
    free(header), free(sent), free(room);
}

static size_t glanced;

static ucs_status_t glance(void *arg, const void *header, size_t header_length, void *data,
                           size_t length, const ucp_am_recv_param_t *param) {
    CHECK(header_length == glanced % 5 && length == glanced * 3 && (uintptr_t)data % 8 == 0);
    CHECK(has_pattern(header, header_length, 3) && has_pattern(data, length, 3));
    /* What is already on its way to this handler goes to the next. */
    if (++glanced == 20) set_handler(2, glance, NULL);
    CHECK(arg || param->recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA);
    if (glanced == 200)
        OK(ucp_worker_set_am_recv_handler(b.worker, &(ucp_am_handler_param_t){15, 2, 0, glance, &b}));
    return UCS_OK;
}

static void short_active_messages_keep_their_order_as_handlers_change(void) {
    open_pair();
    uint8_t *bytes = patterned(1500, 3);
    OK(ucp_worker_set_am_recv_handler(b.worker, &(ucp_am_handler_param_t){15, 2, 0, glance, &b}));
    for (size_t i = 0; i < 500; i++) {
        void *send = ucp_am_send_nbx(a.ep, 2, bytes, i % 5, bytes, 3 * i, FLAGS(UCP_AM_SEND_FLAG_EAGER));
        if (send) ucp_request_free(send);
    }
    UNTIL(glanced == 500, progress());
    free(bytes);
}

static void streams_are_polled_and_read(void) {
    open_pair();
    ucp_stream_poll_ep_t ready[2];
    char room[8];
    size_t length = 0;
    CHECK(ucp_stream_worker_poll(b.worker, ready, 2, 0) == 0 && !ucp_stream_recv_data_nb(b.ep, &length));
    OK(finish(ucp_stream_send_nbx(a.ep, "abcdefg", 7, &PLAIN)));
    UNTIL(ucp_stream_worker_poll(b.worker, ready, 2, 0) == 1, progress());
    CHECK(ready[0].ep == b.ep && ready[0].user_data == &b);
    CHECK(ucp_stream_recv_nbx(b.ep, room, 3, &length, &PLAIN) == NULL && length == 3);
    void *rest = ucp_stream_recv_data_nb(b.ep, &length);
    CHECK(length == 4 && memcmp(rest, "defg", 4) == 0);
    ucp_stream_data_release(b.ep, rest);

    void *receive = ucp_stream_recv_nb(b.ep, room, 2, ucp_dt_make_contig(4), NULL, &length, 0);
    OK(finish(ucp_stream_send_nb(a.ep, "wxyz", 4, ucp_dt_make_contig(1), NULL, 0)));
    UNTIL(ucp_stream_recv_request_test(receive, &length) == UCS_OK, progress());
    CHECK(length == 4 && memcmp(room, "wxyz", 4) == 0);
    ucp_request_free(receive);
}

static uint64_t fetch(struct region region, ucp_atomic_fetch_op_t op, uint64_t value, uint64_t result) {
    OK(finish(ucp_atomic_fetch_nb(a.ep, op, value, &result, 8, (uintptr_t)region.base, region.rkey, NULL)));
    return result;
}

static void remote_memory_is_read_and_written(void) {
    open_pair();
    uint8_t *heap = malloc(LARGE), *sent = patterned(LARGE, 5), *room = malloc(LARGE);
    for (int allocates = 0; allocates < 2; allocates++) {
        struct region region = open_region(allocates ? NULL : heap, LARGE, UCS_MEMORY_TYPE_HOST);
        uint64_t address = (uintptr_t)region.base;
        CHECK(ucp_put_nbi(a.ep, sent, LARGE, address, region.rkey) >= UCS_OK);
        OK(ucp_worker_fence(a.worker));
        CHECK(ucp_get_nbi(a.ep, room, LARGE, address, region.rkey) >= UCS_OK);
        OK(finish(ucp_worker_flush_nb(a.worker, 0, NULL)));
        CHECK(has_pattern(room, LARGE, 5) && has_pattern(region.base, LARGE, 5));

        fetch(region, UCP_ATOMIC_FETCH_OP_SWAP, 6, 0);
        CHECK(fetch(region, UCP_ATOMIC_FETCH_OP_CSWAP, 7, 99) == 6);
        CHECK(fetch(region, UCP_ATOMIC_FETCH_OP_CSWAP, 6, 12) == 6);
        CHECK(fetch(region, UCP_ATOMIC_FETCH_OP_FOR, 3, 0) == 12);
        CHECK(fetch(region, UCP_ATOMIC_FETCH_OP_FAND, 9, 0) == 15);
        CHECK(fetch(region, UCP_ATOMIC_FETCH_OP_FXOR, 8, 0) == 9);
        OK(ucp_atomic_post(a.ep, UCP_ATOMIC_POST_OP_ADD, UINT32_MAX, 4, address, region.rkey));
        OK(ucp_worker_fence(a.worker));
        CHECK(fetch(region, UCP_ATOMIC_FETCH_OP_FADD, 1, 0) == 0);

        ucp_dt_iov_t halves[] = {{sent + 7, 93}, {sent + 100, LARGE - 100}};
        ucp_dt_iov_t thirds[] = {{room, 1}, {room + 1, 50}, {room + 51, LARGE - 58}};
        OK(finish(ucp_put_nbx(a.ep, halves, 2, address, region.rkey, TYPED(ucp_dt_make_iov()))));
        OK(ucp_worker_fence(a.worker));
        OK(finish(ucp_get_nbx(a.ep, thirds, 3, address, region.rkey, TYPED(ucp_dt_make_iov()))));
        CHECK(has_pattern(room, LARGE - 7, 12));

        void *buffers[] = {"first", "second"};
        size_t lengths[] = {5, 6};
        uint64_t addresses[] = {address + 100, address + 8};
        ucp_rkey_h rkeys[] = {region.rkey, region.rkey};
        ucp_dt_local_sgl_t local = {.field_mask = 3, .buffers = buffers, .lengths = lengths};
        ucp_dt_remote_sgl_t remote = {7, addresses, lengths, rkeys};
        ucp_request_param_t list = {
            .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE |
                            UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_COUNT,
            .datatype = ucp_dt_make_sgl(), .remote_datatype = ucp_dt_make_sgl(),
            .remote = &remote, .remote_count = 2};
        OK(finish(ucp_put_nbx(a.ep, &local, 2, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &list)));
        OK(finish(ucp_ep_flush_nb(a.ep, 0, NULL)));
        CHECK(!memcmp(region.base + 100, "first", 5) && !memcmp(region.base + 8, "second", 6));

        uint8_t *pointer;
        int is_mapped = allocates && strncmp(getenv("UCX_TLS"), "sm", 2) == 0;
        CHECK((ucp_rkey_ptr(region.rkey, address + 8, (void **)&pointer) == UCS_OK) == is_mapped);
        CHECK(!is_mapped || *pointer == 's');
        close_region(region);
    }
    close_region(open_region(NULL, 0, UCS_MEMORY_TYPE_HOST));
    close_region(open_region(heap, 0, UCS_MEMORY_TYPE_HOST));
    free(heap), free(sent), free(room);
}

static void blocking_calls_make_their_own_progress(void) {
    open_side(&b, 0, (ucp_worker_params_t){0});
    connect_side(&b, &b);
    a.ep = b.ep;
    uint64_t words[2] = {0}, address = (uintptr_t)words, value = 5;
    uint32_t half;
    struct region region = open_region(words, sizeof words, UCS_MEMORY_TYPE_HOST);
    OK(ucp_put(b.ep, &value, 8, address, region.rkey));
    OK(ucp_ep_flush(b.ep));
    OK(ucp_atomic_cswap64(b.ep, 5, 7, address, region.rkey, &value));
    OK(ucp_atomic_add32(b.ep, 2, address + 8, region.rkey));
    OK(ucp_worker_flush(b.worker));
    OK(ucp_atomic_swap32(b.ep, 3, address + 8, region.rkey, &half));
    CHECK(value == 5 && half == 2);
    OK(ucp_get(b.ep, &value, 8, address, region.rkey));
    CHECK(value == 7);
    close_region(region);
    ucp_ep_destroy(b.ep);
    a.ep = b.ep = NULL;
}

#define REFUSED(call, status) CHECK(finish(call) == (status))

static void bad_input_is_refused(void) {
    open_pair();
    uint64_t word = 0, junk[512] = {0}, address;
    struct region region = open_region(NULL, 64, UCS_MEMORY_TYPE_HOST);
    address = (uintptr_t)region.base;
    REFUSED(ucp_put_nbx(a.ep, &word, 8, address - 8, region.rkey, &PLAIN), UCS_ERR_OUT_OF_RANGE);
    REFUSED(ucp_get_nbx(a.ep, &word, 8, address, NULL, &PLAIN), UCS_ERR_INVALID_PARAM);
    ucp_request_param_t *words = TYPED(ucp_dt_make_contig(8));
    REFUSED(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &word, 1, address + 1, region.rkey, words),
            UCS_ERR_INVALID_PARAM);
    REFUSED(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_CSWAP, &word, 1, address, region.rkey, words),
            UCS_ERR_INVALID_PARAM);
    REFUSED(ucp_tag_send_nbx(a.ep, &word, SIZE_MAX / 2, 0, words), UCS_ERR_INVALID_PARAM);
    REFUSED(ucp_tag_send_nbx(a.ep, &word, 1, 0, TYPED(UCP_DATATYPE_STRIDED)), UCS_ERR_INVALID_PARAM);
    REFUSED(ucp_am_send_nbx(a.ep, 1 << 16, NULL, 0, NULL, 0, &PLAIN), UCS_ERR_INVALID_PARAM);
    REFUSED(ucp_am_recv_data_nbx(b.worker, junk, &word, 8, &PLAIN), UCS_ERR_INVALID_PARAM);
    ucp_request_param_t rocm = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                .memory_type = UCS_MEMORY_TYPE_ROCM};
    REFUSED(ucp_tag_send_nbx(a.ep, &word, 8, 0, &rocm), UCS_ERR_UNSUPPORTED);

    ucp_ep_h ep;
    ucp_rkey_h rkey;
    ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, (ucp_address_t *)junk};
    CHECK(ucp_ep_create(a.worker, &params, &ep) == UCS_ERR_INVALID_ADDR);
    CHECK(ucp_ep_create(a.worker, &(ucp_ep_params_t){0}, &ep) == UCS_ERR_INVALID_PARAM);
    CHECK(ucp_ep_rkey_unpack(a.ep, junk, &rkey) == UCS_ERR_INVALID_ADDR);
    CHECK(ucp_worker_arm(a.worker) == UCS_ERR_INVALID_PARAM);
    OK(finish(ucp_put_nbx(a.ep, &word, 8, address, region.rkey, &PLAIN)));
    OK(finish(ucp_ep_flush_nbx(a.ep, &PLAIN)));
    close_region(region);
}

RUN_TESTS(layouts_differ_between_the_sides, active_messages_are_kept_and_received,
          short_active_messages_keep_their_order_as_handlers_change,
          streams_are_polled_and_read, remote_memory_is_read_and_written,
          blocking_calls_make_their_own_progress, bad_input_is_refused)
