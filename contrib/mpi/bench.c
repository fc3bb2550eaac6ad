/* Five small benchmarks. Usage: bench [MILLISECONDS_EACH]
 * Each line has a name, a figure and its unit. Ranks 0 and 1 run the first three. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "expect.h"

#define WORLD MPI_COMM_WORLD

enum { WINDOW = 64, LARGE = 1 << 20, BLOCK = 4096, BATCHES = 9 };
static char *out, *in;
static double budget;

static void ping_pong(void)
{
    if (rank == 0)
        MPI_Send(out, 8, MPI_BYTE, 1, 0, WORLD);
    if (rank < 2)
        MPI_Recv(in, 8, MPI_BYTE, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
    if (rank == 1)
        MPI_Send(out, 8, MPI_BYTE, 0, 0, WORLD);
}

/* A window of messages from one buffer into one buffer, and an acknowledgement, as in OSU's. */
static void window_of(int length)
{
    MPI_Request requests[WINDOW];
    MPI_Status statuses[WINDOW];

    if (rank > 1)
        return;
    for (int i = 0; i < WINDOW; i++)
        if (rank == 0)
            MPI_Isend(out, length, MPI_BYTE, 1, 1, WORLD, &requests[i]);
        else
            MPI_Irecv(in, length, MPI_BYTE, 0, 1, WORLD, &requests[i]);
    MPI_Waitall(WINDOW, requests, statuses);
    if (rank == 0)
        MPI_Recv(in, 0, MPI_BYTE, 1, 2, WORLD, MPI_STATUS_IGNORE);
    else
        MPI_Send(out, 0, MPI_BYTE, 0, 2, WORLD);
}

static void small_window(void) { window_of(8); }
static void large_window(void) { window_of(LARGE); }
static void all_to_all(void) { MPI_Alltoall(out, BLOCK, MPI_BYTE, in, BLOCK, MPI_BYTE, WORLD); }
static void all_reduce(void) { MPI_Allreduce(out, in, 8, MPI_DOUBLE, MPI_SUM, WORLD); }

static double batch(void (*step)(void), long steps)
{
    MPI_Barrier(WORLD);
    double start = MPI_Wtime(), time;
    for (long i = 0; i < steps; i++)
        step();
    time = MPI_Wtime() - start;
    MPI_Allreduce(MPI_IN_PLACE, &time, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return time;
}

static int compare(const void *a, const void *b)
{
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

/* The seconds of one step in the median batch. Finding the batch's size also warms up. */
static double measure(void (*step)(void))
{
    double times[BATCHES];
    long steps = 1;

    batch(step, 2);
    while (batch(step, steps) < budget / BATCHES / 2 || batch(step, steps) < budget / BATCHES / 2)
        steps *= 2;
    for (int i = 0; i < BATCHES; i++)
        times[i] = batch(step, steps) / steps;
    qsort(times, BATCHES, sizeof *times, compare);
    return times[BATCHES / 2];
}

static void report(const char *name, double figure, const char *unit)
{
    if (rank == 0)
        printf("%s %.4f %s\n", name, figure, unit);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    if (getenv("LD_PRELOAD"))
        expect_only_rucx();
    MPI_Comm_size(WORLD, &size);
    budget = (argc > 1 ? atof(argv[1]) : 100) / 1000;
    size_t room = LARGE + (size_t)size * BLOCK;
    if (size < 2 || budget <= 0 || !(out = aligned_alloc(BLOCK, room)) || !(in = aligned_alloc(BLOCK, room))) {
        fprintf(stderr, "usage: bench [MILLISECONDS_EACH], on 2 ranks or more\n");
        MPI_Abort(WORLD, 2);
    }
    memset(out, 0x3f, room);
    memset(in, 0, room);

    report("latency", measure(ping_pong) / 2 * 1e6, "us");
    report("rate", WINDOW / measure(small_window) / 1e6, "M/s");
    report("bandwidth", WINDOW / measure(large_window), "MiB/s");
    report("all-to-all", measure(all_to_all) * 1e6, "us");
    report("all-reduce", measure(all_reduce) * 1e6, "us");
    free(out);
    free(in);
    return MPI_Finalize();
}
