/* The few calls of ucp.h that the benchmarks share. */
#pragma once

#include "processes.h"

#include <ucp/api/ucp.h>

#define OK(status) CHECK((status) == UCS_OK)

static const ucp_request_param_t PLAIN;

/* A worker's address, in shared memory. */
struct card {
    _Alignas(4096) atomic_int is_written;
    char address[4092];
};

static inline ucp_context_h open_context(void) {
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_context_h context;
    OK(ucp_init(&params, NULL, &context));
    return context;
}

static inline ucp_worker_h open_worker(ucp_context_h context, struct card *card) {
    ucp_worker_h worker;
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    OK(ucp_worker_get_address(worker, &address, &length));
    CHECK(length <= sizeof card->address);
    memcpy(card->address, address, length);
    card->is_written = 1;
    ucp_worker_release_address(worker, address);
    return worker;
}

static inline ucp_ep_h connect_to(ucp_worker_h worker, struct card *card) {
    while (!card->is_written) usleep(100);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (ucp_address_t *)card->address};
    ucp_ep_h ep;
    OK(ucp_ep_create(worker, &params, &ep));
    return ep;
}

static inline void *send_tag(ucp_ep_h ep, const void *bytes, size_t length, ucp_tag_t tag) {
    return ucp_tag_send_nbx(ep, bytes, length, tag, &PLAIN);
}

static inline void *receive_tag(ucp_worker_h worker, void *bytes, size_t length, ucp_tag_t tag) {
    return ucp_tag_recv_nbx(worker, bytes, length, tag, UINT64_MAX, &PLAIN);
}

/* Makes progress until an operation has succeeded, and frees its request. */
static inline void finish(ucp_worker_h worker, void *request) {
    if (!request) return;
    CHECK(!UCS_PTR_IS_ERR(request));
    ucs_status_t status;
    SPIN_UNTIL((status = ucp_request_check_status(request)) != UCS_INPROGRESS,
               ucp_worker_progress(worker));
    OK(status);
    ucp_request_free(request);
}

/* The operations of `greet` that have not finished. */
static long greetings;

static inline void on_sent(void *request, ucs_status_t status, void *unused) {
    OK(status);
    greetings--;
    ucp_request_free(request);
}

static inline void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                               void *length) {
    on_sent(request, status, NULL);
    CHECK(info->length == (size_t)length);
}

/* Starts to send a peer one message of at most 16 KiB, and to receive one like it. */
static inline void greet(ucp_worker_h worker, ucp_ep_h ep, size_t length) {
    static char source[16 * KIB], sink[16 * KIB];
    ucp_request_param_t param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
        .cb.recv = on_received, .user_data = (void *)length};
    void *receive = ucp_tag_recv_nbx(worker, sink, length, length, UINT64_MAX, &param);
    param.cb.send = on_sent;
    void *send = ucp_tag_send_nbx(ep, source, length, length, &param);
    CHECK(!UCS_PTR_IS_ERR(receive) && !UCS_PTR_IS_ERR(send));
    greetings += (receive != NULL) + (send != NULL);
}
