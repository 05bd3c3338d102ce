/* Assertions, deadlines and patterned bytes for the C tests. */
#pragma once

#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "%s:%d: %s: failed: %s\n", __FILE__, __LINE__, __func__, #condition); \
            fflush(NULL); \
            _Exit(1); \
        } \
    } while (0)

#define PATIENCE_SECONDS 200

/* Repeats `step` until `condition` holds. */
#define UNTIL(condition, step) \
    for (time_t deadline = seconds() + PATIENCE_SECONDS; !(condition); step) \
        CHECK(seconds() < deadline)

#define COUNT(array) (sizeof(array) / sizeof *(array))

static inline time_t seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec;
}

static inline uint8_t pattern(size_t index, unsigned seed) {
    return (uint8_t)(((uint32_t)index + seed) * 2654435761u >> 24);
}

static inline uint8_t *patterned(size_t length, unsigned seed) {
    uint8_t *bytes = malloc(length + 1);
    CHECK(bytes);
    for (size_t i = 0; i < length; i++) bytes[i] = pattern(i, seed);
    return bytes;
}

static inline int has_pattern(const void *bytes, size_t length, unsigned seed) {
    for (size_t i = 0; i < length; i++)
        if (((const uint8_t *)bytes)[i] != pattern(i, seed)) return 0;
    return 1;
}
