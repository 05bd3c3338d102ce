/* OpenSHMEM: puts, fences and atomics, on the symmetric heap and on static data. */
#include <shmem.h>

#include "check.h"

#define LENGTH (1 << 20)
#define ROUNDS 10

static long counter, flag;
static int winner = -1;

int main(void) {
    shmem_init();
    int rank = shmem_my_pe(), size = shmem_n_pes();
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    uint8_t *inbox = shmem_malloc(LENGTH), *room = malloc(LENGTH);
    long *total = shmem_calloc(1, sizeof(long));

    /* The flag is static and the inbox is not, so on one host they take different routes. */
    for (long round = 1; round <= ROUNDS; round++) {
        uint8_t *sent = patterned(LENGTH, rank + round);
        shmem_putmem_nbi(inbox, sent, LENGTH, next);
        shmem_fence();
        shmem_long_atomic_set(&flag, round, next);
        shmem_long_wait_until(&flag, SHMEM_CMP_EQ, round);
        CHECK(has_pattern(inbox, LENGTH, previous + round));
        shmem_getmem(room, inbox, LENGTH, next);
        CHECK(has_pattern(room, LENGTH, rank + round));
        shmem_long_atomic_add(total, round, 0);
        CHECK(shmem_long_atomic_fetch_inc(&counter, 0) / size == round - 1);
        shmem_barrier_all();
        free(sent);
    }
    int has_won = shmem_int_atomic_compare_swap(&winner, -1, rank, 0) == -1;
    shmem_barrier_all();
    CHECK(has_won == (shmem_int_g(&winner, 0) == rank));
    CHECK(shmem_long_g(total, 0) == size * ROUNDS * (ROUNDS + 1) / 2);
    uint8_t *theirs = shmem_ptr(inbox, next);
    CHECK((theirs != NULL) == (strncmp(getenv("UCX_TLS"), "sm", 2) == 0));
    CHECK(!theirs || has_pattern(theirs, LENGTH, rank + ROUNDS));
    shmem_barrier_all();
    shmem_finalize();
    printf("ok rank %d of %d\n", rank, size);
    return 0;
}
