/* What mpi4py's suite does not reach, with every byte checked. Any number of ranks form a ring. */
#include <mpi.h>
#include <pthread.h>

#include "check.h"

#define WORLD MPI_COMM_WORLD
#define THREADS 3

static int rank, size, next, previous;

static void large_messages(void) {
    for (int length = 1; length <= 1 << 24; length = length * 7 + 1) {
        uint8_t *sent = patterned(length, rank), *room = calloc(1, length);
        MPI_Sendrecv(sent, length, MPI_BYTE, next, 1, room, length, MPI_BYTE, previous, 1, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK(has_pattern(room, length, previous));
        free(sent), free(room);
    }
}

/* Each side is strided or contiguous, and the two strides differ. */
static void strided_messages(void) {
    for (int count = 3; count < 400000; count *= 50) {
        for (int shape = 1; shape < 4; shape++) {
            int strides[2] = {shape & 1 ? 2 : 1, shape & 2 ? 3 : 1};
            MPI_Datatype types[2];
            for (int i = 0; i < 2; i++) {
                MPI_Type_vector(count, 1, strides[i], MPI_DOUBLE, &types[i]);
                MPI_Type_commit(&types[i]);
            }
            double *sent = calloc(3 * count, 8), *room = calloc(3 * count, 8);
            for (int i = 0; i < count; i++) sent[i * strides[0]] = i + rank + 1;
            MPI_Request send;
            MPI_Message message;
            MPI_Isend(sent, 1, types[0], next, 2, WORLD, &send);
            MPI_Mprobe(previous, 2, WORLD, &message, MPI_STATUS_IGNORE);
            MPI_Mrecv(room, 1, types[1], &message, MPI_STATUS_IGNORE);
            MPI_Wait(&send, MPI_STATUS_IGNORE);
            for (int i = 0; i < count * strides[1]; i++)
                CHECK(room[i] == (i % strides[1] ? 0 : i / strides[1] + previous + 1));
            MPI_Type_free(&types[0]), MPI_Type_free(&types[1]);
            free(sent), free(room);
        }
    }
}

static void truncated_messages(void) {
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    for (int length = 64; length <= 1 << 22; length *= 256) {
        uint8_t *sent = patterned(length, 0), room[17] = {[16] = 0x77};
        MPI_Request send;
        int class;
        MPI_Isend(sent, length, MPI_BYTE, next, 3, comm, &send);
        MPI_Error_class(MPI_Recv(room, 16, MPI_BYTE, previous, 3, comm, MPI_STATUS_IGNORE), &class);
        CHECK(class == MPI_ERR_TRUNCATE && room[16] == 0x77);
        CHECK(MPI_Wait(&send, MPI_STATUS_IGNORE) == MPI_SUCCESS);
        free(sent);
    }
    MPI_Comm_free(&comm);
}

static void *converse(void *number) {
    int tag = 10 + (int)(intptr_t)number;
    for (int length = 1; length < 1000000; length *= 5) {
        uint8_t *sent = patterned(length, rank + tag), *room = calloc(1, length);
        MPI_Request both[2];
        MPI_Status statuses[2];
        int is_done = 0;
        MPI_Irecv(room, length, MPI_BYTE, previous, tag, WORLD, &both[0]);
        MPI_Issend(sent, length, MPI_BYTE, next, tag, WORLD, &both[1]);
        UNTIL((MPI_Testall(2, both, &is_done, statuses), is_done), sched_yield());
        CHECK(has_pattern(room, length, previous + tag));
        free(sent), free(room);
    }
    return NULL;
}

static void threaded_messages(void) {
    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, converse, (void *)i));
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

/* The window is the last one, and its ranks go on to a barrier as each has freed it. */
static void large_accumulates(int allocates) {
    enum { LENGTH = 300000 };
    long *ours = allocates ? NULL : malloc(LENGTH * sizeof(long)), *sent = malloc(LENGTH * sizeof(long));
    MPI_Win window;
    if (allocates)
        MPI_Win_allocate(LENGTH * sizeof(long), sizeof(long), MPI_INFO_NULL, WORLD, &ours, &window);
    else
        MPI_Win_create(ours, LENGTH * sizeof(long), sizeof(long), MPI_INFO_NULL, WORLD, &window);
    for (int i = 0; i < LENGTH; i++) ours[i] = 1, sent[i] = i + rank;
    MPI_Win_fence(0, window);
    MPI_Accumulate(sent, LENGTH, MPI_LONG, next, 0, LENGTH, MPI_LONG, MPI_SUM, window);
    MPI_Accumulate(sent, LENGTH, MPI_LONG, previous, 0, LENGTH, MPI_LONG, MPI_SUM, window);
    MPI_Win_fence(0, window);
    for (int i = 0; i < LENGTH; i++) CHECK(ours[i] == 1 + 2 * i + next + previous);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);

    long *room = calloc(LENGTH, sizeof(long));
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next, 0, window);
    MPI_Put(sent, LENGTH, MPI_LONG, next, 0, LENGTH, MPI_LONG, window);
    MPI_Win_flush(next, window);
    MPI_Get(room, LENGTH, MPI_LONG, next, 0, LENGTH, MPI_LONG, window);
    MPI_Win_unlock(next, window);
    CHECK(memcmp(room, sent, LENGTH * sizeof(long)) == 0);
    MPI_Win_free(&window);
    MPI_Barrier(WORLD);
    free(sent), free(room), free(allocates ? NULL : ours);
}

int main(int argc, char **argv) {
    int level, sum;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
    CHECK(level == MPI_THREAD_MULTIPLE);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    next = (rank + 1) % size, previous = (rank + size - 1) % size;
    large_messages();
    strided_messages();
    truncated_messages();
    threaded_messages();
    large_accumulates(0);
    large_accumulates(1);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD);
    CHECK(sum == size * (size - 1) / 2);
    MPI_Finalize();
    printf("ok rank %d of %d\n", rank, size);
    return 0;
}
