/* Forked peers, and the memory that they share. If any process fails, all end. */
#pragma once

#include "measure.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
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
