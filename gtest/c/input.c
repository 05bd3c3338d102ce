/* Bad input: damaged addresses and keys, accesses that must fail, and strangers on a port. */
#include <arpa/inet.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "pair.h"

#define ENVELOPE 16
#define LENGTH (128u << 10)

static uint32_t crc32(const uint8_t *bytes, size_t length) {
    uint32_t crc = ~0u;
    for (size_t bit = 0; bit < 8 * length; bit++)
        crc = crc >> 1 ^ ((crc ^ bytes[bit / 8] >> bit % 8) & 1 ? 0xedb88320 : 0);
    return ~crc;
}

static void seal(uint8_t *envelope, uint32_t length) {
    uint32_t body[2] = {length - ENVELOPE, crc32(envelope + ENVELOPE, length - ENVELOPE)};
    memcpy(envelope + 4, body, 8);
    memcpy(envelope + 12, &(uint32_t){crc32(envelope, 12)}, 4);
}

static ucs_status_t connect_to(const void *address) {
    ucp_ep_h ep;
    ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, address};
    return ucp_ep_create(a.worker, &params, &ep);
}

static ucs_status_t query(const void *address) {
    return ucp_worker_address_query((void *)address, &(ucp_worker_address_attr_t){1});
}

static ucs_status_t unpack(const void *key) {
    ucp_rkey_h rkey;
    ucs_status_t status = ucp_ep_rkey_unpack(a.ep, key, &rkey);
    if (status == UCS_OK) ucp_rkey_destroy(rkey);
    return status;
}

static ucs_status_t import(const void *handle) {
    ucp_mem_h memh;
    ucp_mem_map_params_t params = {UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER,
                                   .exported_memh_buffer = handle};
    return ucp_mem_map(a.context, &params, &memh);
}

/* Every form of `good` ends where readable memory does. `intact` is what it gives undamaged. */
static void damage(ucs_status_t (*use)(const void *), const void *good, size_t length,
                   ucs_status_t intact, const char *name) {
    size_t page = sysconf(_SC_PAGESIZE);
    uint8_t *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uint8_t *end = pages + page, *copy = end - length;
    CHECK(length <= page && mprotect(end, page, PROT_NONE) == 0);
    FILE *log = tmpfile();
    int errors = dup(2), accepted = 0;
    dup2(fileno(log), 2);

    for (size_t kept = 0; kept < length; kept++)
        accepted += use(memcpy(end - kept, good, kept)) != UCS_ERR_INVALID_ADDR;
    for (size_t bit = 0; bit < 8 * length; bit += bit < 8 * ENVELOPE ? 1 : 9) {
        memcpy(copy, good, length);
        copy[bit / 8] ^= 1 << bit % 8;
        accepted += use(copy) != UCS_ERR_INVALID_ADDR;
    }
    /* Cut short in a slot of its full size. */
    memset(memcpy(copy, good, length) + length / 2, 0xaa, length - length / 2);
    accepted += use(copy) != UCS_ERR_INVALID_ADDR;
    CHECK(ftruncate(2, 0) == 0 && lseek(2, 0, SEEK_SET) == 0);
    memcpy(copy, good, length);
    copy[3]++;
    seal(copy, length);
    ucs_status_t later = use(copy);

    char said[512] = "", expected[128];
    CHECK(dup2(errors, 2) == 2 && pread(fileno(log), said, sizeof said - 1, 0) > 0);
    snprintf(expected, sizeof expected, "the %s has format version 2", name);
    CHECK(accepted == 0 && later == UCS_ERR_UNSUPPORTED && strstr(said, expected));
    CHECK(use(memcpy(copy, good, length)) == intact);
    close(errors);
    fclose(log);
    munmap(pages, 2 * page);
}

static void damaged_addresses_keys_and_handles_are_refused(void) {
    open_pair();
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(b.worker, &address, &length));
    damage(connect_to, address, length, UCS_OK, "worker address");
    damage(query, address, length, UCS_OK, "worker address");
    ucp_worker_release_address(b.worker, address);

    struct region region = open_region(NULL, 64, UCS_MEMORY_TYPE_HOST);
    void *key;
    OK(ucp_rkey_pack(b.context, region.memh, &key, &length));
    damage(unpack, key, length, UCS_OK, "remote key");
    ucp_rkey_buffer_release(key);
    close_region(region);

    /* Only an mlx5 adapter makes one, or can use one that is intact. */
    uint8_t handle[ENVELOPE + 17] = "UEp\1";
    seal(handle, sizeof handle);
    damage(import, handle, sizeof handle, UCS_ERR_UNSUPPORTED, "exported mapping");
}

/* To the other process, of which one has the side `a` and the other `b`. */
static int channel;
static pid_t child;

static void tell(const void *bytes, size_t length) {
    CHECK(send(channel, bytes, length, MSG_NOSIGNAL) == (ssize_t)length);
}

static void *hear(void) {
    static uint64_t message[512];
    ssize_t length;
    UNTIL((length = recv(channel, message, sizeof message, MSG_DONTWAIT)) >= 0, progress());
    CHECK(length > 0);
    return message;
}

/* Runs `target` in a process of its own, and connects to it. */
static void start(void (*target)(void)) {
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0 && (child = fork()) >= 0);
    channel = ends[!child];
    close(ends[!!child]);
    open_side(child ? &a : &b, 0, (ucp_worker_params_t){0});
    if (child) {
        ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, hear()};
        OK(ucp_ep_create(a.worker, &params, &a.ep));
        return;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(b.worker, &address, &length));
    tell(address, length);
    ucp_worker_release_address(b.worker, address);
    target();
    close_pair();
    exit(0);
}

static void join(void) {
    int status;
    UNTIL(waitpid(child, &status, WNOHANG) == child, progress());
    CHECK(status == 0);
    close(channel);
}

static int is_zero(const uint8_t *bytes, size_t length) {
    return bytes[0] == 0 && memcmp(bytes, bytes + 1, length - 1) == 0;
}

static struct region map(void *base, size_t length, unsigned flags, unsigned prot) {
    struct region region = {0};
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS | (prot ? UCP_MEM_MAP_PARAM_FIELD_PROT : 0),
        .address = base, .length = length, .flags = flags, .prot = prot};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    OK(ucp_mem_map(b.context, &params, &region.memh));
    OK(ucp_mem_query(region.memh, &attr));
    region.base = attr.address;
    return region;
}

/* The bits of a case's number. */
enum { ALLOCATED = 1, PRIVATE = 2, CASES = 4 };

static void offer_and_unmap(void) {
    for (int kind = 0; kind < CASES; kind++) {
        uint8_t *around = calloc(3, LENGTH);
        unsigned prot = kind & PRIVATE ? UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE : 0;
        struct region region = kind & ALLOCATED ? map(NULL, LENGTH, UCP_MEM_MAP_ALLOCATE, prot)
                                                : map(around + LENGTH, LENGTH, 0, prot);
        void *key;
        size_t length;
        OK(ucp_rkey_pack(b.context, region.memh, &key, &length));
        tell(&region.base, sizeof region.base);
        tell(key, length);
        ucp_rkey_buffer_release(key);
        hear();
        CHECK(is_zero(region.base, LENGTH) && is_zero(around, 3 * LENGTH));

        tell("ready", 5);
        if (!prot) UNTIL(((volatile uint8_t *)region.base)[LENGTH - 1], progress());
        OK(ucp_mem_unmap(b.context, region.memh));
        memset(around, 0, 3 * LENGTH);
        struct region successor = map(NULL, LENGTH, UCP_MEM_MAP_ALLOCATE, 0);
        tell("unmapped", 8);
        hear();
        CHECK(is_zero(successor.base, LENGTH) && is_zero(around, 3 * LENGTH));
        OK(ucp_mem_unmap(b.context, successor.memh));
        free(around);
    }
}

static ucs_status_t flushed(ucs_status_ptr_t request) {
    ucs_status_t status = finish(request), flush = finish(ucp_ep_flush_nbx(a.ep, &PLAIN));
    return status == UCS_OK ? flush : status;
}

static void expect_of_all(ucs_status_t expected, uint64_t address, size_t length, ucp_rkey_h rkey) {
    uint8_t *bytes = memset(malloc(length), 1, length);
    uint64_t one = 1, previous, word = address + length - 8;
    ucp_request_param_t *post = TYPED(ucp_dt_make_contig(8)), fetch = *post;
    fetch.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    fetch.reply_buffer = &previous;
    CHECK(flushed(ucp_put_nbx(a.ep, bytes, length, address, rkey, &PLAIN)) == expected);
    CHECK(flushed(ucp_get_nbx(a.ep, bytes, length, address, rkey, &PLAIN)) == expected);
    CHECK(flushed(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &one, 1, word, rkey, post)) == expected);
    CHECK(flushed(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_SWAP, &one, 1, word, rkey, &fetch)) == expected);
    free(bytes);
}

static void an_access_outside_without_the_right_or_after_unmap_fails(void) {
    start(offer_and_unmap);
    uint8_t *ones = memset(malloc(LENGTH), 1, LENGTH);
    for (int kind = 0; kind < CASES; kind++) {
        uint64_t base = *(uint64_t *)hear();
        ucp_rkey_h rkey;
        OK(ucp_ep_rkey_unpack(a.ep, hear(), &rkey));
        for (size_t length = 8; length <= LENGTH; length *= LENGTH / 8) {
            if (kind & PRIVATE) expect_of_all(UCS_ERR_REJECTED, base, length, rkey);
            else expect_of_all(UCS_ERR_OUT_OF_RANGE, base + LENGTH + 8 - length, length, rkey);
        }
        tell("done", 4);

        hear();
        char news;
        /* These puts race with the unmap. */
        UNTIL(recv(channel, &news, 1, MSG_DONTWAIT) == 1,
              finish(ucp_put_nbx(a.ep, ones, kind & PRIVATE ? 0 : LENGTH, base, rkey, &PLAIN)));
        flushed(NULL);
        for (size_t length = 8; length <= LENGTH; length *= LENGTH / 8)
            expect_of_all(kind & PRIVATE ? UCS_ERR_REJECTED : UCS_ERR_INVALID_ADDR, base, length, rkey);
        ucp_rkey_destroy(rkey);
        tell("done", 4);
    }
    free(ones);
    join();
}

/* The old mapping is gone when unmap returns, whatever peers had begun. */
static void a_fixed_address_can_be_mapped_again_at_once(void) {
    size_t length = 32u << 20;
    uint8_t *place = mmap(NULL, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uint8_t *ones = memset(malloc(length), 1, length), *room = malloc(length);
    setenv("UCX_RMA_SCHEME", "am", 1);
    open_pair();
    unsetenv("UCX_RMA_SCHEME");
    struct region old = map(place, length, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED, 0);
    void *key;
    OK(ucp_rkey_pack(b.context, old.memh, &key, &(size_t){0}));
    OK(ucp_ep_rkey_unpack(a.ep, key, &old.rkey));
    ucp_rkey_buffer_release(key);
    void *get = ucp_get_nbx(a.ep, room, length, (uintptr_t)place, old.rkey, &PLAIN);
    void *put = ucp_put_nbx(a.ep, ones, length, (uintptr_t)place, old.rkey, &PLAIN);
    UNTIL(*(volatile uint8_t *)place, progress());

    OK(ucp_mem_unmap(b.context, old.memh));
    struct region new = map(place, length, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED, 0);
    finish(get);
    flushed(put);
    CHECK(is_zero(place, length));
    ucp_rkey_destroy(old.rkey);
    OK(ucp_mem_unmap(b.context, new.memh));
    free(ones);
    free(room);
}

static void accept_at_once(ucp_conn_request_h request, void *unused) {
    CHECK(!b.ep);
    ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request};
    OK(ucp_ep_create(b.worker, &params, &b.ep));
}

static void limit_descriptors(rlim_t count) {
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = count;
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

static void listen_for_one_client(void) {
    limit_descriptors(1024);
    struct sockaddr_in any_port = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    ucp_listener_h listener;
    ucp_listener_params_t params = {
        UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        {(struct sockaddr *)&any_port, sizeof any_port}, .conn_handler = {accept_at_once}};
    ucp_listener_attr_t bound = {UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    OK(ucp_listener_create(b.worker, &params, &listener));
    OK(ucp_listener_query(listener, &bound));
    tell(&bound.sockaddr, sizeof any_port);
    OK(finish(ucp_tag_recv_nbx(b.worker, NULL, 0, 1, ALL_BITS, &PLAIN)));
    hear();
    ucp_listener_destroy(listener);
}

static void strangers_do_not_keep_a_client_from_a_listener(void) {
    start(listen_for_one_client);
    limit_descriptors(2048);
    struct sockaddr_in port = *(struct sockaddr_in *)hear();
    static uint8_t huge[ENVELOPE] = "UCq\1\377\377\377\377";
    memcpy(huge + 12, &(uint32_t){crc32(huge, 12)}, 4);
    int strangers[1100];
    for (size_t i = 0; i < COUNT(strangers); i++) {
        strangers[i] = socket(AF_INET, SOCK_STREAM, 0);
        CHECK(connect(strangers[i], (struct sockaddr *)&port, sizeof port) == 0);
        if (i == 0) send(strangers[i], "GET / HTTP/1.1\r\n\r\n", 18, 0);
        else if (i % 2) send(strangers[i], huge, i == 1 ? ENVELOPE : ENVELOPE / 2, 0);
    }
    ucp_ep_h ep;
    ucp_ep_params_t client = {UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
                              .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                              .sockaddr = {(struct sockaddr *)&port, sizeof port}};
    OK(ucp_ep_create(a.worker, &client, &ep));
    OK(finish(ucp_tag_send_sync_nbx(ep, NULL, 0, 1, &PLAIN)));
    tell("done", 4);
    join();
    for (size_t i = 0; i < COUNT(strangers); i++) close(strangers[i]);
}

RUN_TESTS(damaged_addresses_keys_and_handles_are_refused,
          an_access_outside_without_the_right_or_after_unmap_fails,
          a_fixed_address_can_be_mapped_again_at_once,
          strangers_do_not_keep_a_client_from_a_listener)
