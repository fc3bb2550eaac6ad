/* Checks every collective, blocking and not, at several sizes and roots.
 * Usage: collectives [threads] [ucx] [time]
 * With `ucx` it expects UCX itself in place of rucx, and with `time` it only times a few. */
#include <mpi.h>
#include <time.h>

#include "expect.h"

static int is_blocking, root, length, round_number;
static MPI_Comm comm;
static int *out, *in, *counts, *starts, *in_counts, *in_starts;

/* Runs MPI_Name, or else MPI_Iname and waits for it. */
#define RUN(blocking, nonblocking, ...)            \
    do {                                           \
        MPI_Request request;                       \
        if (is_blocking) {                         \
            blocking(__VA_ARGS__);                 \
        } else {                                   \
            nonblocking(__VA_ARGS__, &request);    \
            MPI_Wait(&request, MPI_STATUS_IGNORE); \
        }                                          \
    } while (0)

/* The word at `index` of what rank `from` gives in this round. */
static int word(int from, int index)
{
    return (from * 7919 + index * 31 + round_number * 101) % 100003;
}

static void expect_part(const int *words, int count, int from, int first)
{
    for (int i = 0; i < count; i++)
        EXPECT(words[i] == word(from, first + i));
}

static void expect_sums(int count, int first)
{
    for (int i = 0; i < count; i++) {
        int sum = 0;
        for (int from = 0; from < size; from++)
            sum += word(from, first + i);
        EXPECT(in[i] == sum);
    }
    EXPECT(in[count] == -1);
}

/* Whether each rank's part has arrived: its words from `first` on, as `lengths` and `places` say. */
static void expect_parts(const int *lengths, const int *places, int first)
{
    for (int from = 0; from < size; from++)
        expect_part(in + (places ? places[from] : from * length), lengths ? lengths[from] : length, from, first);
}

/* Starts a round with new words to give, and no trace of the last. */
static void next_round(void)
{
    round_number++;
    for (int i = 0; i <= size * (length + 2 * size); i++)
        out[i] = word(rank, i), in[i] = -1;
}

static void rooted(void)
{
    next_round();
    RUN(MPI_Bcast, MPI_Ibcast, out, length, MPI_INT, root, comm);
    expect_part(out, length, root, 0);

    next_round();
    RUN(MPI_Reduce, MPI_Ireduce, out, in, length, MPI_INT, MPI_SUM, root, comm);
    if (rank == root)
        expect_sums(length, 0);

    next_round();
    RUN(MPI_Gather, MPI_Igather, out, length, MPI_INT, in, length, MPI_INT, root, comm);
    if (rank == root)
        expect_parts(NULL, NULL, 0);

    next_round();
    RUN(MPI_Gatherv, MPI_Igatherv, out, counts[rank], MPI_INT, in, counts, starts, MPI_INT, root, comm);
    if (rank == root)
        expect_parts(counts, starts, 0);

    next_round();
    RUN(MPI_Scatter, MPI_Iscatter, out, length, MPI_INT, in, length, MPI_INT, root, comm);
    expect_part(in, length, root, rank * length);

    next_round();
    RUN(MPI_Scatterv, MPI_Iscatterv, out, counts, starts, MPI_INT, in, counts[rank], MPI_INT, root, comm);
    expect_part(in, counts[rank], root, starts[rank]);
}

static void unrooted(void)
{
    next_round();
    RUN(MPI_Allreduce, MPI_Iallreduce, out, in, length, MPI_INT, MPI_SUM, comm);
    expect_sums(length, 0);

    next_round();
    memcpy(in, out, length * sizeof *in);
    RUN(MPI_Allreduce, MPI_Iallreduce, MPI_IN_PLACE, in, length, MPI_INT, MPI_SUM, comm);
    expect_sums(length, 0);

    next_round();
    RUN(MPI_Allgather, MPI_Iallgather, out, length, MPI_INT, in, length, MPI_INT, comm);
    expect_parts(NULL, NULL, 0);

    next_round();
    RUN(MPI_Allgatherv, MPI_Iallgatherv, out, counts[rank], MPI_INT, in, counts, starts, MPI_INT, comm);
    expect_parts(counts, starts, 0);

    next_round();
    RUN(MPI_Alltoall, MPI_Ialltoall, out, length, MPI_INT, in, length, MPI_INT, comm);
    expect_parts(NULL, NULL, rank * length);

    next_round();
    RUN(MPI_Alltoallv, MPI_Ialltoallv, out, counts, starts, MPI_INT, in, in_counts, in_starts, MPI_INT, comm);
    expect_parts(in_counts, in_starts, starts[rank]);

    next_round();
    RUN(MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, out, in, length, MPI_INT, MPI_SUM, comm);
    expect_sums(length, rank * length);

    next_round();
    RUN(MPI_Reduce_scatter, MPI_Ireduce_scatter, out, in, counts, MPI_INT, MPI_SUM, comm);
    expect_sums(counts[rank], rank * length + rank * (rank - 1) / 2);
}

/* No rank leaves a barrier before the last has entered it, by the clock that they share. */
static void barrier(void)
{
    double entered, left, last;
    struct timespec now;

    if (rank == root)
        usleep(2000);
    clock_gettime(CLOCK_MONOTONIC, &now), entered = now.tv_sec + now.tv_nsec * 1e-9;
    RUN(MPI_Barrier, MPI_Ibarrier, comm);
    clock_gettime(CLOCK_MONOTONIC, &now), left = now.tv_sec + now.tv_nsec * 1e-9;
    RUN(MPI_Allreduce, MPI_Iallreduce, &entered, &last, 1, MPI_DOUBLE, MPI_MAX, comm);
    EXPECT(left >= last);
}

/* Many at once, waited for in the opposite order. */
static void overlapping(void)
{
    enum { MANY = 50 };
    MPI_Request requests[MANY];

    next_round();
    for (int i = 0; i < MANY; i++)
        MPI_Iallreduce(out + i, in + i, 1, MPI_INT, MPI_SUM, comm, &requests[i]);
    for (int i = MANY; i--;)
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    expect_sums(MANY, 0);
}

/* Makes buffers for parts of about `words`. The uneven parts leave a gap of one word between them. */
static void prepare(int words)
{
    length = words;
    out = realloc(out, (size * (length + 2 * size) + 1) * sizeof *out);
    in = realloc(in, (size * (length + 2 * size) + 1) * sizeof *in);
    counts = realloc(counts, 4 * size * sizeof *counts);
    starts = counts + size, in_counts = starts + size, in_starts = in_counts + size;
    for (int i = 0; i < size; i++) {
        counts[i] = length + i, starts[i] = i ? starts[i - 1] + counts[i - 1] + 1 : 0;
        in_counts[i] = length + rank, in_starts[i] = i * (length + rank + 1);
    }
}

static void use(MPI_Comm chosen)
{
    comm = chosen;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
}

static void check(int words)
{
    prepare(words);
    for (is_blocking = 0; is_blocking < 2; is_blocking++) {
        root = (root + 1) % size;
        rooted();
        unrooted();
        barrier();
    }
}

/* Prints the microseconds that one call takes, after a tenth as many to warm up. */
#define TIME(title, words, repeats, call)                                              \
    do {                                                                               \
        double start = 0;                                                              \
        prepare(words), next_round();                                                  \
        for (int i = -repeats / 10; i < repeats; i++) {                                \
            start = i ? start : MPI_Wtime();                                           \
            call;                                                                      \
        }                                                                              \
        MPI_Barrier(comm);                                                             \
        if (rank == 0)                                                                 \
            printf("time %s %.3f\n", title, (MPI_Wtime() - start) * 1e6 / repeats);    \
    } while (0)

static void time_some(void)
{
    TIME("barrier", 1, 10000, MPI_Barrier(comm));
    TIME("allreduce-8B", 2, 10000, MPI_Allreduce(out, in, length, MPI_INT, MPI_SUM, comm));
    TIME("allreduce-1MiB", 1 << 18, 200, MPI_Allreduce(out, in, length, MPI_INT, MPI_SUM, comm));
    TIME("bcast-64KiB", 1 << 14, 2000, MPI_Bcast(out, length, MPI_INT, 0, comm));
    TIME("alltoall-4KiB", 1 << 10, 5000, MPI_Alltoall(out, length, MPI_INT, in, length, MPI_INT, comm));
}

static int is_given(char **words, const char *wanted)
{
    while (*++words && strcmp(*words, wanted)) {
    }
    return *words != NULL;
}

int main(int count, char **words)
{
    int wanted = is_given(words, "threads") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, provided;
    MPI_Comm part;

    MPI_Init_thread(&count, &words, wanted, &provided);
    use(MPI_COMM_WORLD);
    EXPECT(provided >= wanted);
    if (is_given(words, "time")) {
        time_some();
    } else {
        check(1), check(100), overlapping(), check(3001), check(150001);
        /* A second team, whose ranks run the other way. */
        MPI_Comm_split(comm, 0, -rank, &part);
        use(part), check(777), use(MPI_COMM_WORLD);
        MPI_Comm_free(&part);
    }
    if (!is_given(words, "ucx"))
        expect_only_rucx();
    MPI_Finalize();
    if (rank == 0)
        printf("checks passed on %d ranks\n", size);
    return 0;
}
