/* Device memory. It needs a CUDA driver, or contrib/with-cuda-model. */
#include "pair.h"

static void transfer(const void *from, void *to, size_t length, const ucp_request_param_t *param) {
    void *receive = ucp_tag_recv_nbx(b.worker, to, length, 0, 0, param);
    OK(finish(ucp_tag_send_nbx(a.ep, from, length, 0, &PLAIN)));
    OK(finish(receive));
}

static void device_memory_is_detected_and_moved(void) {
    open_pair();
    ucp_context_attr_t context = {UCP_ATTR_FIELD_MEMORY_TYPES};
    OK(ucp_context_query(a.context, &context));
    CHECK(context.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA));
    struct region device = open_region(NULL, LARGE, UCS_MEMORY_TYPE_CUDA);
    struct region again = open_region(device.base, LARGE, UCS_MEMORY_TYPE_UNKNOWN);
    ucp_mem_attr_t attr = {UCP_MEM_ATTR_FIELD_MEM_TYPE};
    OK(ucp_mem_query(again.memh, &attr));
    CHECK(attr.mem_type == UCS_MEMORY_TYPE_CUDA);

    ucp_request_param_t ways[] = {
        PLAIN,
        {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = UCS_MEMORY_TYPE_CUDA},
        {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = device.memh}};
    uint8_t *room = malloc(LARGE);
    uint64_t address = (uintptr_t)device.base;
    for (unsigned i = 0; i < 2 * COUNT(ways); i++) {
        size_t length = i & 1 ? LARGE : 8;
        uint8_t *sent = patterned(length + 1, i);
        transfer(sent, device.base, length, &ways[i / 2]);
        OK(finish(ucp_get_nbx(a.ep, room, length, address, again.rkey, &PLAIN)));
        CHECK(has_pattern(room, length, i));
        OK(finish(ucp_put_nbx(a.ep, sent + 1, length, address, device.rkey, &PLAIN)));
        OK(finish(ucp_ep_flush_nbx(a.ep, &PLAIN)));
        transfer(device.base, room, length, &PLAIN);
        CHECK(has_pattern(room, length, i + 1));
        free(sent);
    }

    /* The operand and the reply of an atomic are on the device too. */
    uint64_t word = 40, operand = 2;
    struct region host = open_region(&word, 8, UCS_MEMORY_TYPE_HOST);
    ucp_request_param_t fetch = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
        .datatype = ucp_dt_make_contig(8), .reply_buffer = device.base + 8};
    transfer(&operand, device.base, 8, &PLAIN);
    OK(finish(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, device.base, 1, (uintptr_t)&word, host.rkey, &fetch)));
    transfer(device.base + 8, &operand, 8, &PLAIN);
    CHECK(word == 42 && operand == 40);

    ucp_dt_iov_t list = {device.base, 8};
    CHECK(finish(ucp_tag_send_nbx(a.ep, &list, 1, 0, TYPED(ucp_dt_make_iov()))) == UCS_ERR_UNSUPPORTED);
    close_region(host), close_region(again), close_region(device);
    free(room);
}

RUN_TESTS(device_memory_is_detected_and_moved)
