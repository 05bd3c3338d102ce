/* Clocks, processors and the sizing of a measurement. Each program prints one figure on a line, as
 * NAME VALUE UNIT, which is what contrib/compare reads. */
#pragma once
#define _GNU_SOURCE

#include <errno.h>
#include <unistd.h>

#include "../../gtest/c/check.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define MOST_SIZES 256

/* What `-t` sets: the seconds for which one figure is timed. */
static double point_seconds = 0.04;

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Moves this thread to the nth of the processors that the program was started with. */
static inline void pin(int nth) {
    static cpu_set_t allowed;
    if (!CPU_COUNT(&allowed)) CHECK(!sched_getaffinity(0, sizeof allowed, &allowed));
    nth %= CPU_COUNT(&allowed);
    cpu_set_t one;
    CPU_ZERO(&one);
    for (int cpu = 0; !CPU_COUNT(&one); cpu++)
        if (CPU_ISSET(cpu, &allowed) && nth-- == 0) CPU_SET(cpu, &one);
    CHECK(!sched_setaffinity(0, sizeof one, &one));
}

/* Repeats `step` until `condition` holds. A long wait yields, in case its peer needs this core. */
#define SPIN_UNTIL(condition, step) \
    for (unsigned spins = 1; !(condition); spins++) { \
        step; \
        if (spins % 16384 == 0) sched_yield(); \
    }

/* The seconds of one iteration. `batch` runs so many and returns their time, which must be the same
 * number in every process that takes part. Finding the count is also the warm-up. */
static inline double seconds_each(double (*batch)(long), long fewest) {
    long count = fewest;
    batch(count);
    double took = batch(count);
    while (took < point_seconds / 8) took = batch(count *= 2);
    if (took < point_seconds) took = batch(count = count * point_seconds / took + 1);
    return took / count;
}

/* How many messages are in flight in a test of bandwidth, each in a buffer of its own. */
static inline int window_for(size_t size, size_t most) {
    size_t fitting = 4 * MIB / size;
    return fitting < 2 ? 2 : fitting > most ? most : fitting;
}

static inline void report(const char *test, size_t size, double value, const char *unit) {
    printf("%s/%zu %.6g %s\n", test, size, value, unit);
    fflush(stdout);
}

static inline _Noreturn void refuse(const char *usage, const char *word) {
    if (word) fprintf(stderr, "%s: cannot use '%s'\n", program_invocation_short_name, word);
    fprintf(stderr, "usage: %s [-t MILLISECONDS] %s\n", program_invocation_short_name, usage);
    exit(2);
}

/* A positive number up to 4g, which may end in k, m or g. */
static inline size_t parse_number(const char *usage, const char *word) {
    char *end;
    size_t number = strtoull(word, &end, 10);
    const char *suffixes = "kmg", *suffix = *end && !end[1] ? strchr(suffixes, *end) : NULL;
    int shift = suffix ? 10 * (suffix - suffixes + 1) : 0;
    if ((*end && !suffix) || !number || number > (4096 * MIB) >> shift) refuse(usage, word);
    return number << shift;
}

/* A command line: `-t`, then the names of tests and the sizes or counts to run them at. */
struct plan {
    /* A bit for each test. */
    unsigned tests;
    size_t sizes[MOST_SIZES], size_count;
};

static inline int wants(const struct plan *plan, int test) {
    return plan->tests >> test & 1;
}

/* `usage` starts with the tests' names, as in "[first|second]... [SIZE]...". The default is all of
 * them, at the sizes `usual`, which end with a zero. */
static inline struct plan parse_plan(char **words, const char *usage, const size_t *usual) {
    struct plan plan = {0};
    for (words++; *words; words++) {
        if (!strcmp(*words, "-t") && words[1]) {
            point_seconds = parse_number(usage, *++words) / 1e3;
        } else if (**words >= '0' && **words <= '9' && plan.size_count < MOST_SIZES) {
            plan.sizes[plan.size_count++] = parse_number(usage, *words);
        } else {
            unsigned bit = 1;
            for (const char *name = usage + 1;; bit *= 2) {
                size_t length = strcspn(name, "|]");
                if (length == strlen(*words) && !strncmp(name, *words, length)) break;
                if (name[length] != '|') refuse(usage, strcmp(*words, "-h") ? *words : NULL);
                name += length + 1;
            }
            plan.tests |= bit;
        }
    }
    if (!plan.tests) plan.tests = ~0u;
    if (!plan.size_count)
        while (*usual) plan.sizes[plan.size_count++] = *usual++;
    return plan;
}
