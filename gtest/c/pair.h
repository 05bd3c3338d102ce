/* Two workers of one thread, each with a context of its own and an endpoint to the other. */
#pragma once

#include <ucp/api/ucp.h>

#include "check.h"

#define OK(status) CHECK((status) == UCS_OK)
#define ALL_BITS UINT64_MAX
/* Every transport sends this by rendezvous. */
#define LARGE (4u << 20)
#define MARK 0x5eed

/* The client's bytes in each request. */
struct area {
    int mark;
    int uses;
};

struct side {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h ep;
    ucs_status_t failure;
};

/* What the callbacks of an operation have been told. */
struct seen {
    int calls;
    ucs_status_t status;
    ucp_tag_recv_info_t info;
};

struct region {
    ucp_mem_h memh;
    uint8_t *base;
    ucp_rkey_h rkey;
};

static struct side a, b;
static int inits, cleanups;
/* The library is ucr, and not UCX. Each deliberate difference depends on this. */
static int is_ucr;
static const ucp_request_param_t PLAIN;

static inline void init_area(void *request) {
    *(struct area *)request = (struct area){.mark = MARK};
    inits++;
}

static inline void clean_area(void *request) {
    CHECK(((struct area *)request)->mark == MARK);
    cleanups++;
}

static inline void on_failure(void *side, ucp_ep_h ep, ucs_status_t status) {
    ((struct side *)side)->failure = status;
}

static inline void on_done(void *request, ucs_status_t status, void *data) {
    struct seen *seen = data;
    seen->calls++;
    seen->status = status;
}

static inline void on_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                          void *data) {
    CHECK(info);
    ((struct seen *)data)->info = *info;
    on_done(request, status, data);
}

static inline void on_length(void *request, ucs_status_t status, size_t length, void *data) {
    ((struct seen *)data)->info.length = length;
    on_done(request, status, data);
}

#define CALLING(member, function, data, more) \
    (&(ucp_request_param_t){ \
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | (more), \
        .cb.member = function, .user_data = data})
#define FLAGS(bits) (&(ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = bits})
#define TYPED(type) \
    (&(ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = type})

static inline void progress(void) {
    unsigned count = a.worker ? ucp_worker_progress(a.worker) : 0;
    /* Stock UCX connects on a thread of its own. */
    if (count + (b.worker ? ucp_worker_progress(b.worker) : 0) == 0) sched_yield();
}

/* Makes progress until an operation is complete, and frees its request. */
static inline ucs_status_t finish(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    UNTIL(ucp_request_check_status(request) != UCS_INPROGRESS, progress());
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

static inline char *context_info(ucp_context_h context) {
    char *text;
    size_t length;
    FILE *stream = open_memstream(&text, &length);
    ucp_context_print_info(context, stream);
    fclose(stream);
    return text;
}

static inline void open_side(struct side *side, uint64_t more_features, ucp_worker_params_t worker) {
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE |
                      UCP_PARAM_FIELD_REQUEST_INIT | UCP_PARAM_FIELD_REQUEST_CLEANUP,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_RMA |
                    UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | more_features,
        .request_size = sizeof(struct area), .request_init = init_area,
        .request_cleanup = clean_area};
    *side = (struct side){0};
    OK(ucp_init(&params, NULL, &side->context));
    OK(ucp_worker_create(side->context, &worker, &side->worker));
    char *info = context_info(side->context);
    is_ucr = strstr(info, "(ucr ") != NULL;
    free(info);
    CHECK(is_ucr == (getenv("LD_PRELOAD") != NULL));
}

static inline void connect_side(struct side *from, struct side *to) {
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(to->worker, &address, &length));
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = address, .err_handler = {on_failure, from}};
    OK(ucp_ep_create(from->worker, &params, &from->ep));
    ucp_worker_release_address(to->worker, address);
}

static inline void open_pair_with(uint64_t more_features, ucp_worker_params_t worker) {
    open_side(&a, more_features, worker);
    open_side(&b, more_features, worker);
    connect_side(&a, &b);
    OK(finish(ucp_ep_flush_nbx(a.ep, &PLAIN)));
    connect_side(&b, &a);
    OK(finish(ucp_ep_flush_nbx(b.ep, &PLAIN)));
}

static inline void open_pair(void) {
    open_pair_with(0, (ucp_worker_params_t){0});
}

static inline void close_side(struct side *side) {
    if (side->worker) ucp_worker_destroy(side->worker);
    if (side->context) ucp_cleanup(side->context);
    *side = (struct side){0};
}

static inline void close_pair(void) {
    if (a.ep) finish(ucp_ep_close_nbx(a.ep, &PLAIN));
    if (b.ep) finish(ucp_ep_close_nbx(b.ep, &PLAIN));
    close_side(&a);
    close_side(&b);
    CHECK(inits == cleanups);
}

/* Opens memory of b's to a: `base`, or else an allocation. */
static inline struct region open_region(void *base, size_t length, ucs_memory_type_t type) {
    struct region region;
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .address = base, .length = length, .flags = base ? 0 : UCP_MEM_MAP_ALLOCATE,
        .memory_type = type};
    OK(ucp_mem_map(b.context, &params, &region.memh));
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH};
    OK(ucp_mem_query(region.memh, &attr));
    CHECK(attr.length >= length);
    region.base = base ? base : attr.address;
    void *packed;
    size_t packed_length;
    OK(ucp_rkey_pack(b.context, region.memh, &packed, &packed_length));
    OK(ucp_ep_rkey_unpack(a.ep, packed, &region.rkey));
    ucp_rkey_buffer_release(packed);
    return region;
}

static inline void close_region(struct region region) {
    ucp_rkey_destroy(region.rkey);
    OK(ucp_mem_unmap(b.context, region.memh));
}

static inline void set_handler(unsigned id, ucp_am_recv_callback_t handler, void *arg) {
    ucp_am_handler_param_t param = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        .id = id, .cb = handler, .arg = arg, .flags = UCP_AM_FLAG_PERSISTENT_DATA};
    OK(ucp_worker_set_am_recv_handler(b.worker, &param));
}

/* Runs the tests that are named on the command line, or else all. */
#define RUN_TESTS(...) \
    int main(int argc, char **argv) { \
        setvbuf(stdout, NULL, _IOLBF, 0); \
        void (*tests[])(void) = {__VA_ARGS__}; \
        char names[] = #__VA_ARGS__, *rest = names; \
        for (size_t i = 0; i < COUNT(tests); i++) { \
            char *name = strtok_r(rest, ", ", &rest); \
            if (argc > 1 && strcmp(argv[1], name) != 0) continue; \
            tests[i](); \
            close_pair(); \
            printf("ok %s\n", name); \
        } \
        return 0; \
    }
