/* Floods, containers, exhausted resources and fork, between two processes that each use side a. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "pair.h"

#define LONG 300000
#define BUDGET (64 << 20)
#define SETTING "UCX_UNEXPECTED_HEADERS"
/* The sends that a sender leaves unfinished: more than the receiver keeps headers of. */
#define WINDOW 80000

enum { FLOOD = 1, LATER, SWAP };

static int channel, rank;

static pid_t start(void (*part)(void)) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child) return child;
    alarm(2 * PATIENCE_SECONDS);
    part();
    fflush(NULL);
    _exit(0);
}

static void await_success(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void run_pair(void (*first)(void), void (*second)(void)) {
    int ends[2];
    pid_t children[2];
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    for (rank = 0; rank < 2; rank++) channel = ends[rank], children[rank] = start(rank ? second : first);
    close(ends[0]), close(ends[1]);
    await_success(children[0]), await_success(children[1]);
}

/* Gives the peer some bytes, and takes its own in their place. It is also a barrier. */
static void swap(void *bytes, size_t length, size_t room) {
    void *copy = memcpy(malloc(length + 1), bytes, length);
    void *send = ucp_tag_send_sync_nbx(a.ep, copy, length, SWAP, &PLAIN);
    OK(finish(ucp_tag_recv_nbx(a.worker, bytes, room, SWAP, ALL_BITS, &PLAIN)));
    OK(finish(send));
    free(copy);
}

static void barrier(void) {
    swap(&rank, 0, 0);
}

static ucs_status_t connect_to(const void *address, ucp_ep_h *ep) {
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = address, .err_handler = {on_failure, &a}};
    return ucp_ep_create(a.worker, &params, ep);
}

static char their_address[4096];

static void meet_as(ucs_thread_mode_t mode) {
    ucp_address_t *ours;
    size_t length;
    open_side(&a, 0, (ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_THREAD_MODE, mode});
    OK(ucp_worker_get_address(a.worker, &ours, &length));
    CHECK(send(channel, ours, length, 0) > 0);
    CHECK(recv(channel, their_address, sizeof their_address, 0) > 0);
    ucp_worker_release_address(a.worker, ours);
    OK(connect_to(their_address, &a.ep));
    barrier();
}

static void meet(void) {
    meet_as(UCS_THREAD_MODE_SINGLE);
}

static ucp_mem_h map(uint8_t **base, int allocates) {
    ucp_mem_h memh;
    ucp_mem_map_params_t params = {
        UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        allocates ? NULL : *base, LONG, allocates ? UCP_MEM_MAP_ALLOCATE : 0};
    ucp_mem_attr_t attr = {UCP_MEM_ATTR_FIELD_ADDRESS};
    OK(ucp_mem_map(a.context, &params, &memh));
    OK(ucp_mem_query(memh, &attr));
    *base = attr.address;
    return memh;
}

static ucp_rkey_h swap_keys(ucp_mem_h memh, uint64_t *address) {
    char key[4096];
    void *packed;
    size_t length;
    ucp_rkey_h rkey;
    OK(ucp_rkey_pack(a.context, memh, &packed, &length));
    swap(memcpy(key, packed, length), length, sizeof key), swap(address, 8, 8);
    ucp_rkey_buffer_release(packed);
    OK(ucp_ep_rkey_unpack(a.ep, key, &rkey));
    return rkey;
}

/* Both sides call this. Each has bytes of its own, so none can come from the wrong process. */
static void work_out(void) {
    uint8_t *ours = patterned(LONG, rank), *room = malloc(LONG), *heap = malloc(LONG);
    for (int allocates = 0; allocates < 2; allocates++) {
        uint8_t *base = heap;
        ucp_mem_h memh = map(&base, allocates);
        uint64_t remote = (uintptr_t)memcpy(base, ours, LONG);
        ucp_rkey_h rkey = swap_keys(memh, &remote);
        void *send = ucp_tag_send_nbx(a.ep, base, LONG, SWAP, &PLAIN);
        OK(finish(ucp_tag_recv_nbx(a.worker, memset(room, 0, LONG), LONG, SWAP, ALL_BITS, &PLAIN)));
        OK(finish(send));
        CHECK(has_pattern(room, LONG, !rank));
        OK(finish(ucp_get_nbx(a.ep, memset(room, 0, LONG), LONG, remote, rkey, &PLAIN)));
        CHECK(has_pattern(room, LONG, !rank));
        barrier();
        OK(finish(ucp_put_nbx(a.ep, ours, LONG, remote, rkey, &PLAIN)));
        OK(finish(ucp_ep_flush_nbx(a.ep, &PLAIN)));
        barrier();
        CHECK(has_pattern(base, LONG, !rank));
        ucp_rkey_destroy(rkey);
        OK(ucp_mem_unmap(a.context, memh));
    }
    free(ours), free(room), free(heap);
}

static void plain(void) {
    meet();
    work_out();
}

static long status_field(const char *format) {
    char line[256];
    long value = -1;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status) && sscanf(line, format, &value) != 1) {}
    fclose(status);
    CHECK(value != -1);
    return value;
}

static long peak_resident(void) {
    return status_field("VmHWM: %ld") << 10;
}

static void check_growth(long before, long bound, const char *side) {
    printf("the %s grew by %.1f MiB\n", side, (peak_resident() - before) / 1048576.0);
    CHECK(peak_resident() - before <= bound);
}

/* What the library prints goes to a file from now on. A failed check is still seen. */
static void start_transcript(void) {
    stderr = fdopen(dup(STDERR_FILENO), "w");
    CHECK(dup2(memfd_create("transcript", 0), STDERR_FILENO) == STDERR_FILENO);
}

static int mentions(const char *words) {
    static char text[1 << 16];
    int count = 0;
    text[pread(STDERR_FILENO, text, sizeof text - 1, 0)] = 0;
    for (char *at = text; (at = strstr(at, words)); at++) count++;
    return count;
}

static uint64_t flood_length;
static void *(*send_one)(const uint64_t *words);

static void pour(void) {
    static uint64_t words[WINDOW][6];
    static void *window[WINDOW];
    meet();
    long before = peak_resident();
    for (uint64_t number = 0; number < flood_length + WINDOW; number++) {
        size_t place = number % WINDOW;
        OK(finish(window[place]));
        words[place][0] = words[place][5] = number;
        window[place] = number < flood_length ? send_one(words[place]) : NULL;
    }
    /* A request is the sender's own, and so is how many it starts. */
    check_growth(before, WINDOW * 800L + (8 << 20), "sender");
    barrier();
}

static void *send_tag(const uint64_t *words) {
    /* Past the payloads that the budget holds, and within its headers. */
    if (words[0] == 130000) ucp_request_free(ucp_tag_send_nbx(a.ep, "later", 5, LATER, &PLAIN));
    return ucp_tag_send_nbx(a.ep, words, 48, FLOOD, &PLAIN);
}

static void receive_tags(void) {
    static uint64_t words[2000][6];
    static void *receives[COUNT(words)];
    start_transcript(), meet();
    long before = peak_resident();
    OK(finish(ucp_tag_recv_nbx(a.worker, words, 48, LATER, ALL_BITS, &PLAIN)));
    UNTIL(mentions(SETTING), progress());
    for (uint64_t number = 0; number < flood_length;) {
        for (size_t i = 0; i < COUNT(words); i++)
            receives[i] = ucp_tag_recv_nbx(a.worker, words[i], 48, FLOOD, ALL_BITS, &PLAIN);
        for (size_t i = 0; i < COUNT(words); i++, number++)
            CHECK(finish(receives[i]) == UCS_OK && words[i][0] == number && words[i][5] == number);
    }
    check_growth(before, BUDGET, "receiver");
    CHECK(mentions(SETTING) == 1 && a.failure == UCS_OK);
    barrier();
}

static void unmatched_sends(void) {
    flood_length = getenv("UCR_TEST_FULL") ? 3000000 : 400000, send_one = send_tag;
    run_pair(pour, receive_tags);
}

static void *send_message(const uint64_t *words) {
    return ucp_am_send_nbx(a.ep, 1, NULL, 0, words, 48, FLAGS(UCP_AM_SEND_FLAG_EAGER));
}

static uint64_t *kept[400000], kept_count;

static ucs_status_t keep(void *arg, const void *header, size_t header_length, void *data,
                         size_t length, const ucp_am_recv_param_t *param) {
    CHECK(length == 48 && param->recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA);
    kept[kept_count++] = data;
    return UCS_INPROGRESS;
}

static void set_keeper(void) {
    b.worker = a.worker, set_handler(1, keep, NULL), b.worker = NULL;
}

static void keep_messages(void) {
    start_transcript(), meet(), set_keeper();
    long before = peak_resident();
    UNTIL(mentions(SETTING), progress());
    CHECK(kept_count < flood_length / 2);
    for (uint64_t number = 0; number < flood_length; number++) {
        UNTIL(number < kept_count, progress());
        CHECK(kept[number][0] == number && kept[number][5] == number);
        ucp_am_data_release(a.worker, kept[number]);
    }
    check_growth(before, BUDGET, "receiver");
    barrier();
}

static void kept_active_messages(void) {
    flood_length = COUNT(kept), send_one = send_message;
    run_pair(pour, keep_messages);
}

static uint8_t *chunk;

static void *send_chunk(const uint64_t *words) {
    void *send = ucp_stream_send_nbx(a.ep, chunk, 8192, &PLAIN);
    if (words[0] == flood_length - 1) OK(finish(ucp_tag_send_nbx(a.ep, "later", 5, LATER, &PLAIN)));
    return send;
}

static void receive_stream(void) {
    uint8_t room[8192];
    size_t length;
    meet();
    long before = peak_resident();
    OK(finish(ucp_tag_recv_nbx(a.worker, room, 5, LATER, ALL_BITS, &PLAIN)));
    for (uint64_t number = 0; number < flood_length; number++) {
        OK(finish(ucp_stream_recv_nbx(a.ep, room, 8192, &length, FLAGS(UCP_STREAM_RECV_FLAG_WAITALL))));
        CHECK(memcmp(room, chunk, 8192) == 0);
    }
    check_growth(before, BUDGET, "receiver");
    barrier();
}

static void an_unread_stream(void) {
    flood_length = 2 * BUDGET / 8192, send_one = send_chunk, chunk = patterned(8192, 1);
    run_pair(pour, receive_stream);
}

static void deny(int call) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L) == 0);
    CHECK(prctl(PR_SET_SECCOMP, (long)SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(filter), filter}) == 0);
}

static void deny_all(void) {
    deny(SYS_process_vm_readv), deny(SYS_process_vm_writev), deny(SYS_userfaultfd);
}

static void denied_before(void) {
    deny_all(), plain();
}

static void denied_after(void) {
    plain(), deny_all(), work_out();
}

static void system_calls_are_denied(void) {
    run_pair(denied_before, plain), run_pair(denied_after, denied_after);
}

static void as_first_process(void) {
    CHECK(getpid() == 1 && mount("proc", "/proc", "proc", 0, NULL) == 0);
    CHECK(mount("tmpfs", "/dev/shm", "tmpfs", 0, "size=1m") == 0);
    CHECK(posix_fallocate(open("/dev/shm/all", O_CREAT | O_RDWR, 0600), 0, 1 << 20) == 0);
    plain();
}

static void contained(void) {
    CHECK(unshare(CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWNS) == 0);
    CHECK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
    await_success(start(as_first_process));
}

static void with_users_of_its_own(void) {
    CHECK(unshare(CLONE_NEWUSER) == 0);
    plain();
}

static void containers(void) {
    run_pair(contained, contained), run_pair(contained, with_users_of_its_own);
}

static int hoard[256], hoarded;

static void leave_free(int count) {
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = COUNT(hoard);
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    while ((hoard[hoarded] = dup(channel)) >= 0) hoarded++;
    while (count--) close(hoard[--hoarded]);
}

static void run_out_of_descriptors(void) {
    start_transcript(), meet();
    ucs_status_t status = UCS_ERR_EXCEEDS_LIMIT;
    for (int count = 0; status != UCS_OK; count++) {
        struct side other = {0};
        CHECK(status == UCS_ERR_EXCEEDS_LIMIT && mentions("ulimit -n") >= count);
        leave_free(count);
        status = ucp_init(&(ucp_params_t){UCP_PARAM_FIELD_FEATURES, UCP_FEATURE_TAG}, NULL, &other.context);
        if (status == UCS_OK) status = ucp_worker_create(other.context, &(ucp_worker_params_t){0}, &other.worker);
        close_side(&other);
    }
    leave_free(0);
    ucp_ep_h ep;
    CHECK(connect_to(their_address, &ep) == UCS_ERR_EXCEEDS_LIMIT);
    work_out();
}

static void descriptors_run_out(void) {
    run_pair(run_out_of_descriptors, plain);
}

static _Atomic int is_over;

static void *keep_making_progress(void *unused) {
    while (!is_over) {
        uint8_t *base;
        for (int turn = 0; turn < 1000; turn++) ucp_worker_progress(a.worker);
        OK(ucp_mem_unmap(a.context, map(&base, 1)));
    }
    return NULL;
}

static ucp_mem_h inherited_memh;
static ucp_rkey_h inherited_rkey;
static void *inherited_send, *inherited_receive;

static void destroy_all_and_start_afresh(void) {
    ucp_request_cancel(a.worker, inherited_receive);
    ucp_request_free(inherited_receive), ucp_request_free(inherited_send);
    ucp_am_data_release(a.worker, kept[0]);
    CHECK(finish(ucp_tag_send_nbx(a.ep, "child", 5, SWAP, &PLAIN)) == UCS_ERR_NOT_CONNECTED);
    OK(finish(ucp_worker_flush_nbx(a.worker, &PLAIN)));
    ucp_rkey_destroy(inherited_rkey);
    OK(finish(ucp_ep_close_nbx(a.ep, &PLAIN)));
    OK(ucp_mem_unmap(a.context, inherited_memh));
    close_side(&a);
    inits = cleanups = 0;
    open_pair();
    close_region(open_region(NULL, LONG, UCS_MEMORY_TYPE_HOST));
    close_pair();
}

/* Both sides do this, with a thread inside the worker and the context. */
static void fork_in_the_middle(void) {
    uint8_t *base, *room = malloc(LONG), *ours = patterned(LONG, rank);
    uint64_t words[6] = {7};
    pthread_t thread;
    meet_as(UCS_THREAD_MODE_MULTI), set_keeper();
    inherited_memh = map(&base, 1);
    uint64_t remote = (uintptr_t)memcpy(base, ours, LONG);
    inherited_rkey = swap_keys(inherited_memh, &remote);
    OK(finish(send_message(words)));
    inherited_send = ucp_tag_send_nbx(a.ep, ours, LONG, FLOOD, &PLAIN);
    inherited_receive = ucp_tag_recv_nbx(a.worker, NULL, 0, LATER, ALL_BITS, &PLAIN);
    barrier();
    UNTIL(kept_count == 1, progress());
    CHECK(pthread_create(&thread, NULL, keep_making_progress, NULL) == 0);
    for (int child = 0; child < 10; child++) await_success(start(destroy_all_and_start_afresh));
    is_over = 1;
    CHECK(pthread_join(thread, NULL) == 0);
    barrier();

    OK(finish(ucp_tag_send_nbx(a.ep, NULL, 0, LATER, &PLAIN)));
    OK(finish(inherited_receive));
    OK(finish(ucp_tag_recv_nbx(a.worker, room, LONG, FLOOD, ALL_BITS, &PLAIN)));
    OK(finish(inherited_send));
    CHECK(has_pattern(room, LONG, !rank) && kept[0][0] == 7);
    OK(finish(ucp_get_nbx(a.ep, memset(room, 0, LONG), LONG, remote, inherited_rkey, &PLAIN)));
    CHECK(has_pattern(room, LONG, !rank) && a.failure == UCS_OK);
    work_out();
}

static void children_destroy_what_they_inherit(void) {
    run_pair(fork_in_the_middle, fork_in_the_middle);
}

static void linger(void) {
    char word;
    CHECK(recv(channel, &word, 1, 0) == 1);
}

static void die_and_leave_a_child(void) {
    plain(), start(linger);
    CHECK(send(channel, "", 1, 0) == 1);
}

static void outlive_it(void) {
    /* glibc keeps two signals for its threads. */
    long reserved = 3L << 31, ignored = status_field("SigIgn: %lx");
    int broken[2];
    CHECK(signal(SIGPIPE, SIG_DFL) != SIG_ERR && pipe(broken) == 0);
    start_transcript(), close(broken[0]), dup2(broken[1], STDERR_FILENO);
    setenv("UCX_LOG_LEVEL", "debug", 1);
    plain(), linger();
    UNTIL(finish(ucp_tag_send_nbx(a.ep, "x", 1, FLOOD, &PLAIN)) != UCS_OK, progress());
    UNTIL(a.failure != UCS_OK, progress());
    CHECK((status_field("SigCgt: %lx") & ~reserved) == 0 && status_field("SigBlk: %lx") == 0);
    CHECK(status_field("SigIgn: %lx") == (ignored & ~(1L << (SIGPIPE - 1))));
    CHECK(send(channel, "", 1, 0) == 1);
}

static void a_death_shows_through_a_child_and_raises_no_signal(void) {
    run_pair(die_and_leave_a_child, outlive_it);
}

RUN_TESTS(unmatched_sends, kept_active_messages, an_unread_stream,
          system_calls_are_denied, containers, descriptors_run_out, children_destroy_what_they_inherit,
          a_death_shows_through_a_child_and_raises_no_signal)
