/* Does on stock UCX what twin.rs does on ucr. Both run on the adapter model.
 *   twin register OFFSET LENGTH [atomic] [symmetric] [revocable] [export]
 *   twin post            each operation of rc_mlx5 once, after a MARK line in the log
 *   twin count ROUNDS    the measured_ functions, for callgrind
 *   twin time BYTES      registration of fresh pages (this twin only) */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <uct/api/uct.h>
#include <unistd.h>

#define REQUIRE(ok) do { if (!(ok)) { fprintf(stderr, "twin: %s\n", #ok); exit(1); } } while (0)
#define OK(call) REQUIRE((call) == UCS_OK)
#define STARTS(call) REQUIRE((call) >= 0)

#define ARENA ((char *)0x2012340000)
#define ARENA_LENGTH (1 << 20)
#define AM_ID 3

/* libuct exports this function, but its header is not installed. */
typedef struct { uint64_t field_mask; unsigned flags; } pack_params;
enum { PACK_INVALIDATE_RMA = 1, PACK_EXPORT = 4 };
ucs_status_t uct_md_mkey_pack_v2(uct_md_h, uct_mem_h, void *, size_t, const pack_params *, void *);

static uct_component_h component;
static uct_md_h md;
static uct_worker_h worker;
static uct_iface_h near, far;
static uct_ep_h ep;
static uct_rkey_bundle_t key;
static unsigned arrivals;

static void open_domain(void) {
    uct_component_h *components;
    unsigned count;
    uct_md_config_t *config;
    OK(uct_query_components(&components, &count));
    for (unsigned i = 0; i < count; i++) {
        uct_component_attr_t attr = { .field_mask = UCT_COMPONENT_ATTR_FIELD_NAME };
        OK(uct_component_query(components[i], &attr));
        if (!strcmp(attr.name, "ib")) component = components[i];
    }
    REQUIRE(component);
    OK(uct_md_config_read(component, NULL, NULL, &config));
    OK(uct_md_open(component, "mlx5_0", config, &md));
}

static void mark(const char *name) {
    FILE *log = fopen(getenv("MLX5_MODEL_LOG"), "a");
    REQUIRE(log && fprintf(log, "MARK %s\n", name) > 0 && !fclose(log));
}

static int has(char **words, const char *word) {
    while (*words && strcmp(*words, word)) words++;
    return *words != NULL;
}

static void register_memory(char **words) {
    char *start = ARENA + strtoul(words[0], NULL, 10), packed[256];
    size_t length = strtoul(words[1], NULL, 10);
    unsigned flags = UCT_MD_MEM_ACCESS_RMA
        | (has(words, "atomic") ? UCT_MD_MEM_ACCESS_REMOTE_ATOMIC : 0)
        | (has(words, "symmetric") ? UCT_MD_MEM_SYMMETRIC_RKEY : 0);
    pack_params params = { 1, has(words, "revocable") ? PACK_INVALIDATE_RMA
                              : has(words, "export") ? PACK_EXPORT : 0 };
    uct_mem_h memh;
    mark("register");
    OK(uct_md_mem_reg(md, start, length, flags, &memh));
    OK(uct_md_mkey_pack_v2(md, memh, start, length, &params, packed));
    mark("end");
    OK(uct_md_mem_dereg(md, memh));
}

static ucs_status_t arrive(void *arg, void *data, size_t length, unsigned flags) {
    arrivals++;
    return UCS_OK;
}

static uct_iface_h open_interface(void) {
    uct_iface_params_t params = {
        .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
        .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
        .mode.device = { .tl_name = "rc_mlx5", .dev_name = "mlx5_0:1" },
    };
    uct_iface_config_t *config;
    uct_iface_h iface;
    OK(uct_md_iface_config_read(md, "rc_mlx5", NULL, NULL, &config));
    OK(uct_iface_open(md, worker, &params, config, &iface));
    OK(uct_iface_set_am_handler(iface, AM_ID, arrive, NULL, 0));
    uct_iface_progress_enable(iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    return iface;
}

/* Connects two interfaces, and registers the arena. */
static uct_mem_h connect_pair(void) {
    ucs_async_context_t *async;
    uct_ep_h eps[2];
    uct_mem_h memh;
    char device[256], address[256], packed[256];
    OK(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async));
    OK(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &worker));
    near = open_interface();
    far = open_interface();
    for (int i = 0; i < 2; i++) {
        uct_ep_params_t params = { .field_mask = UCT_EP_PARAM_FIELD_IFACE, .iface = i ? far : near };
        OK(uct_ep_create(&params, &eps[i]));
    }
    for (int i = 0; i < 2; i++) {
        OK(uct_iface_get_device_address(i ? far : near, (void *)device));
        OK(uct_ep_get_address(eps[i], (void *)address));
        OK(uct_ep_connect_to_ep(eps[!i], (void *)device, (void *)address));
    }
    ep = eps[0];
    OK(uct_md_mem_reg(md, ARENA, ARENA_LENGTH, UCT_MD_MEM_ACCESS_ALL, &memh));
    OK(uct_md_mkey_pack(md, memh, packed));
    OK(uct_rkey_unpack(component, packed, &key));
    return memh;
}

/* Lets both sides come to rest. The adapter reads its doorbells before it answers any call. */
static void settle(int with_progress) {
    void (*hold)(int) = dlsym(RTLD_DEFAULT, "mlx5_model_hold");
    do hold(0); while (with_progress && uct_worker_progress(worker));
}

static size_t pack(void *destination, void *arg) {
    memset(destination, 0, 1000);
    return 1000;
}

static void completed(uct_completion_t *completion) {}

static void post(void) {
    uct_iov_t iov = { ARENA + 0x8000, 10000, connect_pair(), 0, 1 };
    uct_completion_t done = { completed, 1 << 20, UCS_OK };
    uint64_t remote = (uintptr_t)ARENA + 0x100, wide;
    uint32_t narrow;
    static const char bytes[] = "abcdefgh";
#define STEP(name, call) do { mark(name); STARTS(call); settle(1); } while (0)
    STEP("am_short", uct_ep_am_short(ep, AM_ID, 0x1122334455667788, bytes, 8));
    STEP("am_bcopy", uct_ep_am_bcopy(ep, AM_ID, pack, NULL, 0));
    STEP("put_short", uct_ep_put_short(ep, bytes, 8, remote, key.rkey));
    STEP("put_bcopy", uct_ep_put_bcopy(ep, pack, NULL, remote, key.rkey));
    STEP("put_zcopy", uct_ep_put_zcopy(ep, &iov, 1, remote, key.rkey, &done));
    STEP("get_bcopy", uct_ep_get_bcopy(ep, (uct_unpack_callback_t)memcpy, &wide, 8, remote, key.rkey, &done));
    STEP("get_zcopy", uct_ep_get_zcopy(ep, &iov, 1, remote, key.rkey, &done));
    STEP("add64", uct_ep_atomic64_post(ep, UCT_ATOMIC_OP_ADD, 5, remote, key.rkey));
    static const struct { const char *wide, *narrow; uct_atomic_op_t op; } atomics[] = {
        { "fadd64", "fadd32", UCT_ATOMIC_OP_ADD }, { "and64", "and32", UCT_ATOMIC_OP_AND },
        { "or64", "or32", UCT_ATOMIC_OP_OR },      { "xor64", "xor32", UCT_ATOMIC_OP_XOR },
        { "swap64", "swap32", UCT_ATOMIC_OP_SWAP },
    };
    for (int i = 0; i < 5; i++) {
        STEP(atomics[i].wide, uct_ep_atomic64_fetch(ep, atomics[i].op, 5, &wide, remote, key.rkey, &done));
        STEP(atomics[i].narrow, uct_ep_atomic32_fetch(ep, atomics[i].op, 5, &narrow, remote, key.rkey, &done));
    }
    STEP("cswap64", uct_ep_atomic_cswap64(ep, 6, 5, remote, key.rkey, &wide, &done));
    STEP("cswap32", uct_ep_atomic_cswap32(ep, 6, 5, remote, key.rkey, &narrow, &done));
    mark("end");
}

__attribute__((noipa)) int measured_put(uct_ep_h ep, const void *data, size_t length, uct_rkey_t rkey, uint64_t address) {
    return uct_ep_put_short(ep, data, length, address, rkey) == UCS_OK;
}

__attribute__((noipa)) int measured_am(uct_ep_h ep, const void *data, size_t length) {
    return uct_ep_am_short(ep, AM_ID, 1, data, length) == UCS_OK;
}

__attribute__((noipa)) void measured_poll(uct_iface_h iface) {
    uct_iface_progress(iface);
}

static void count(unsigned rounds) {
    connect_pair();
    for (unsigned round = 1; round <= rounds; round++) {
        REQUIRE(measured_put(ep, "abcdefgh", 8, key.rkey, (uintptr_t)ARENA));
        REQUIRE(measured_am(ep, "abcdefgh", 8));
        settle(0);
        measured_poll(far);
        REQUIRE(arrivals == round);
        settle(1);
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void time_registration(size_t length) {
    for (int round = 0; round < 5; round++) {
        uct_mem_h memh;
        void *pages = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        REQUIRE(pages != MAP_FAILED);
        double start = now();
        OK(uct_md_mem_reg(md, pages, length, UCT_MD_MEM_ACCESS_ALL, &memh));
        double registered = now();
        OK(uct_md_mem_dereg(md, memh));
        printf("register %.0f MiB/s, deregister %.0f MiB/s\n",
               length / 1048576.0 / (registered - start), length / 1048576.0 / (now() - registered));
        munmap(pages, length);
    }
}

int main(int argc, char **argv) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    REQUIRE(mmap(ARENA, ARENA_LENGTH, PROT_READ | PROT_WRITE, flags, -1, 0) == ARENA);
    open_domain();
    if (argc >= 4 && !strcmp(argv[1], "register")) register_memory(argv + 2);
    else if (argc == 2 && !strcmp(argv[1], "post")) post();
    else if (argc == 3 && !strcmp(argv[1], "count")) count(atoi(argv[2]));
    else if (argc == 3 && !strcmp(argv[1], "time")) time_registration(strtoul(argv[2], NULL, 10));
    else REQUIRE(!"the arguments are valid");
    /* The adapter releases what is left. */
    fflush(stdout);
    _exit(0);
}
