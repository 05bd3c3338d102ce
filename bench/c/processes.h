/* Forked peers, and the memory that they share. If any process fails, all end. */
#pragma once

#include "measure.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

/* Zeroed memory that later children share. */
static inline void *shared_memory(size_t length) {
    void *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static inline void reap_children(int options) {
    static const char complaint[] = "a peer has failed\n";
    for (int status; waitpid(-1, &status, options) > 0;)
        if (status) _exit(write(STDERR_FILENO, complaint, sizeof complaint - 1) < 0 ? 2 : 1);
}

static inline void on_child(int signal) {
    int saved = errno;
    reap_children(WNOHANG);
    errno = saved;
}

static inline void join_children(void) {
    reap_children(0);
}

/* As `fork`. It must come before the library is first used. */
static inline pid_t spawn(void) {
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = on_child, .sa_flags = SA_RESTART}, NULL);
    fflush(NULL);
    pid_t parent = getpid(), child = fork();
    CHECK(child >= 0);
    if (!child) CHECK(!prctl(PR_SET_PDEATHSIG, SIGKILL) && getppid() == parent);
    return child;
}

/* Waits, repeating `step`, until `parties` processes have come to the shared counter `arrivals`. */
#define BARRIER(arrivals, parties, step) \
    do { \
        long all = ((arrivals)++ / (parties) + 1) * (parties); \
        SPIN_UNTIL((arrivals) >= all, step); \
    } while (0)

static inline void raise_descriptor_limit(void) {
    struct rlimit limit;
    CHECK(!getrlimit(RLIMIT_NOFILE, &limit));
    limit.rlim_cur = limit.rlim_max;
    CHECK(!setrlimit(RLIMIT_NOFILE, &limit));
}

/* The figure on the line of a file of /proc that starts with `label`. */
static inline double kib_in(const char *path, const char *label) {
    FILE *file = fopen(path, "r");
    char line[256];
    do CHECK(file && fgets(line, sizeof line, file));
    while (strncmp(line, label, strlen(label)));
    fclose(file);
    return atof(line + strlen(label));
}

/* It counts every process, so the host must be otherwise idle. */
static inline double host_kib(const char *label) {
    return kib_in("/proc/meminfo", label);
}
