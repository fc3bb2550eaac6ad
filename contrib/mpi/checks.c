/* Checks an MPI on any number of ranks from 2 up. Usage: checks [threads | until FILE]
 * With `until`, the checks are repeated until FILE exists, and each round prints a line. */
#include <mpi.h>
#include <pthread.h>

#include "expect.h"

#define WORLD MPI_COMM_WORLD
#define COUNT(array) (int)(sizeof(array) / sizeof *(array))

enum { LONGEST = 1 << 19 };
static const int lengths[] = {0, 1, 7, 60, 500, 2100, 17000, 70000, LONGEST};
static int next, previous, *out, *in;

static void fill(int *words, int count, int seed)
{
    for (int i = 0; i < count; i++)
        words[i] = i * 31 + seed;
}

static int holds(const int *words, int count, int seed)
{
    for (int i = 0; i < count; i++)
        if (words[i] != i * 31 + seed)
            return 0;
    return 1;
}

static int count_of(const MPI_Status *status)
{
    int count;
    MPI_Get_count(status, MPI_INT, &count);
    return count;
}

static void ring_of_every_length(void)
{
    MPI_Request request;
    MPI_Status status;

    for (int i = 0; i < COUNT(lengths); i++) {
        fill(out, lengths[i], rank + i);
        MPI_Sendrecv(out, lengths[i], MPI_INT, next, i, in, LONGEST, MPI_INT, previous, i, WORLD, &status);
        EXPECT(count_of(&status) == lengths[i] && holds(in, lengths[i], previous + i));
        MPI_Issend(out, lengths[i], MPI_INT, rank, i, WORLD, &request);
        MPI_Recv(in, LONGEST, MPI_INT, rank, i, WORLD, &status);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        EXPECT(holds(in, lengths[i], rank + i));
    }
}

/* Longest first, so that a short message would overtake if it could. */
static void order_wildcards_and_probes(void)
{
    MPI_Request requests[COUNT(lengths)];
    MPI_Status statuses[COUNT(lengths)], status;
    MPI_Message message;

    fill(out, LONGEST, rank);
    for (int i = COUNT(lengths); i--;)
        MPI_Isend(out, lengths[i], MPI_INT, next, i, WORLD, &requests[i]);
    for (int i = COUNT(lengths); i--;) {
        if (i % 2) {
            MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &message, &status);
            MPI_Mrecv(in, LONGEST, MPI_INT, &message, MPI_STATUS_IGNORE);
        } else {
            MPI_Probe(previous, MPI_ANY_TAG, WORLD, &status);
            MPI_Recv(in, LONGEST, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE);
        }
        EXPECT(status.MPI_TAG == i && status.MPI_SOURCE == previous && count_of(&status) == lengths[i]);
        EXPECT(holds(in, lengths[i], previous));
    }
    MPI_Waitall(COUNT(lengths), requests, statuses);
}

static void cancel_truncation_and_synchronous_sends(void)
{
    MPI_Request request;
    MPI_Status status;
    int flag, class;

    MPI_Irecv(in, 1, MPI_INT, previous, 1, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    EXPECT(MPI_Test_cancelled(&status, &flag) == MPI_SUCCESS && flag);

    MPI_Issend(out, 1, MPI_INT, next, 2, WORLD, &request);
    MPI_Test(&request, &flag, &status);
    EXPECT(!flag);
    MPI_Barrier(WORLD);
    MPI_Recv(in, 1, MPI_INT, previous, 2, WORLD, &status);
    MPI_Wait(&request, &status);

    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int length = 100; length < LONGEST; length *= 1000) {
        in[10] = -1;
        MPI_Isend(out, length, MPI_INT, next, 3, WORLD, &request);
        MPI_Error_class(MPI_Recv(in, 10, MPI_INT, previous, 3, WORLD, &status), &class);
        EXPECT(class == MPI_ERR_TRUNCATE && in[10] == -1 && MPI_Wait(&request, &status) == MPI_SUCCESS);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void derived_types_and_persistent_requests(void)
{
    MPI_Datatype every_second;
    MPI_Request requests[2];
    MPI_Status statuses[2];

    for (int count = 5; count <= LONGEST / 2; count *= 200) {
        MPI_Type_vector(count, 1, 2, MPI_INT, &every_second);
        MPI_Type_commit(&every_second);
        MPI_Recv_init(in, 1, every_second, previous, 4, WORLD, &requests[0]);
        MPI_Send_init(out, 1, every_second, next, 4, WORLD, &requests[1]);
        for (int round = 0; round < 2; round++) {
            fill(out, 2 * count, rank + round);
            memset(in, 0, 2 * count * sizeof *in);
            MPI_Startall(2, requests);
            MPI_Waitall(2, requests, statuses);
            for (int i = 0; i < 2 * count; i++)
                EXPECT(in[i] == (i % 2 ? 0 : i * 31 + previous + round));
        }
        MPI_Request_free(&requests[0]);
        MPI_Request_free(&requests[1]);
        MPI_Type_free(&every_second);
    }
}

/* A registration cache that missed the unmap would send the old pages. */
static void buffers_that_come_and_go(void)
{
    for (int round = 0; round < 3; round++) {
        int *fresh = malloc(40 << 20);
        fill(fresh, LONGEST / 2, rank + round);
        MPI_Sendrecv(fresh, LONGEST / 2, MPI_INT, next, 5, fresh + LONGEST, LONGEST / 2, MPI_INT, previous, 5, WORLD, MPI_STATUS_IGNORE);
        EXPECT(holds(fresh + LONGEST, LONGEST / 2, previous + round));
        free(fresh);
    }
}

static void collectives(void)
{
    for (int count = 1; count * size <= LONGEST; count *= 128) {
        for (int peer = 0; peer < size; peer++)
            fill(out + peer * count, count, rank * size + peer);
        MPI_Alltoall(out, count, MPI_INT, in, count, MPI_INT, WORLD);
        for (int peer = 0; peer < size; peer++)
            EXPECT(holds(in + peer * count, count, peer * size + rank));

        fill(out, count, rank);
        MPI_Allreduce(out, in, count, MPI_INT, MPI_MAX, WORLD);
        EXPECT(holds(in, count, size - 1));
        MPI_Bcast(out, count, MPI_INT, 1, WORLD);
        EXPECT(holds(out, count, 1));
    }
}

static void use_window(MPI_Win window, int *base)
{
    const int count = LONGEST / 8, one = 1;
    MPI_Request request;
    int ticket, sum, winner, nobody = -1;

    base[count] = 0;
    base[count + 1] = nobody;
    fill(out, count, rank);
    MPI_Win_fence(0, window);
    MPI_Put(out, count, MPI_INT, next, 0, count, MPI_INT, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    EXPECT(holds(base, count, previous));

    MPI_Win_lock_all(0, window);
    MPI_Rget(in, count, MPI_INT, next, 0, count, MPI_INT, window, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT(holds(in, count, rank));
    MPI_Fetch_and_op(&one, &ticket, MPI_INT, 0, count, MPI_SUM, window);
    MPI_Compare_and_swap(&rank, &nobody, &winner, MPI_INT, 0, count + 1, window);
    MPI_Win_unlock_all(window);
    MPI_Allreduce(&ticket, &sum, 1, MPI_INT, MPI_SUM, WORLD);
    EXPECT(sum == size * (size - 1) / 2);
    winner = winner == nobody;
    MPI_Allreduce(&winner, &sum, 1, MPI_INT, MPI_SUM, WORLD);
    EXPECT(sum == 1);

    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);
    MPI_Accumulate(&one, 1, MPI_INT, 1, count, 1, MPI_INT, MPI_SUM, window);
    MPI_Win_unlock(1, window);
    MPI_Barrier(WORLD);
    MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window);
    MPI_Get(&sum, 1, MPI_INT, 1, count, 1, MPI_INT, window);
    MPI_Win_unlock(1, window);
    EXPECT(sum == size);
    MPI_Win_free(&window);
}

static void windows(void)
{
    const int bytes = LONGEST;
    int *own = malloc(bytes), *allocated;
    MPI_Win window;

    MPI_Win_create(own, bytes, sizeof *own, MPI_INFO_NULL, WORLD, &window);
    use_window(window, own);
    free(own);
    MPI_Win_allocate(bytes, sizeof *own, MPI_INFO_NULL, WORLD, &allocated, &window);
    use_window(window, allocated);
}

static void *ring_in_thread(void *tag_pointer)
{
    int tag = *(int *)tag_pointer, *words = malloc(2 * 70000 * sizeof *words);
    for (int round = 0; round < 8; round++) {
        int count = lengths[(round + tag) % 8];
        fill(words, count, rank + tag);
        MPI_Sendrecv(words, count, MPI_INT, next, tag, words + count, count, MPI_INT, previous, tag, WORLD, MPI_STATUS_IGNORE);
        EXPECT(holds(words + count, count, previous + tag));
    }
    free(words);
    return NULL;
}

static void threads(void)
{
    pthread_t ids[3];
    int tags[] = {10, 11, 12};
    for (int i = 0; i < COUNT(ids); i++)
        EXPECT(!pthread_create(&ids[i], NULL, ring_in_thread, &tags[i]));
    for (int i = 0; i < COUNT(ids); i++)
        EXPECT(!pthread_join(ids[i], NULL));
}

static int goes_on(const char *until)
{
    int is_missing = access(until, F_OK) != 0;
    MPI_Bcast(&is_missing, 1, MPI_INT, 0, WORLD);
    if (rank == 0) {
        puts("a round has passed");
        fflush(stdout);
    }
    return is_missing;
}

int main(int argc, char **argv)
{
    void (*const checks[])(void) = {
        ring_of_every_length, order_wildcards_and_probes, cancel_truncation_and_synchronous_sends,
        derived_types_and_persistent_requests, buffers_that_come_and_go, collectives, windows,
    };
    int wanted = argc > 1 && !strcmp(argv[1], "threads") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, provided;

    MPI_Init_thread(&argc, &argv, wanted, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    EXPECT(provided >= wanted && size >= 2);
    next = (rank + 1) % size;
    previous = (rank + size - 1) % size;
    out = malloc(LONGEST * sizeof *out);
    in = malloc(LONGEST * sizeof *in);

    do {
        for (int i = 0; i < COUNT(checks); i++) {
            checks[i]();
            MPI_Barrier(WORLD);
        }
    } while (argc > 2 && !strcmp(argv[1], "until") && goes_on(argv[2]));
    if (wanted == MPI_THREAD_MULTIPLE)
        threads();
    expect_only_rucx();
    free(out);
    free(in);
    MPI_Finalize();
    if (rank == 0)
        printf("checks passed on %d ranks\n", size);
    return 0;
}
