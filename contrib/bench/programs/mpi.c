/* The seconds for one MPI message (mpi_lat, mpi_bw) or one collective (allreduce, alltoall, alltoall16). */
#include "common.h"

#include <mpi.h>

#define WORLD MPI_COMM_WORLD

enum { WINDOW = 64 };
static char *out, *in;

static void ping_pong(long count)
{
    for (long leg = 0; leg < 2 * count; leg++)
        if (leg % 2 == rank)
            MPI_Send(out, size, MPI_BYTE, !rank, 0, WORLD);
        else
            MPI_Recv(in, size, MPI_BYTE, !rank, 0, WORLD, MPI_STATUS_IGNORE);
}

/* Windows of messages from one buffer into one buffer, each with an acknowledgement, as in OSU's. */
static void flood(long count)
{
    MPI_Request requests[WINDOW];
    MPI_Status statuses[WINDOW];

    for (; count > 0; count -= WINDOW) {
        int window = count < WINDOW ? count : WINDOW;
        for (int i = 0; i < window; i++)
            if (rank == 0)
                MPI_Isend(out, size, MPI_BYTE, 1, 1, WORLD, &requests[i]);
            else
                MPI_Irecv(in, size, MPI_BYTE, 0, 1, WORLD, &requests[i]);
        MPI_Waitall(window, requests, statuses);
        if (rank == 0)
            MPI_Recv(in, 0, MPI_BYTE, 1, 2, WORLD, MPI_STATUS_IGNORE);
        else
            MPI_Send(out, 0, MPI_BYTE, 0, 2, WORLD);
    }
}

static void all_to_all(long count)
{
    while (count--)
        MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, WORLD);
}

static void all_reduce(long count)
{
    while (count--)
        MPI_Allreduce(out, in, size / sizeof(double), MPI_DOUBLE, MPI_SUM, WORLD);
}

static long share(long count)
{
    MPI_Bcast(&count, 1, MPI_LONG, 0, WORLD);
    MPI_Barrier(WORLD);
    return count;
}

int main(int argc, char **argv)
{
    const char *place = getenv("OMPI_COMM_WORLD_RANK") ?: getenv("PMI_RANK");
    int ranks;

    read_arguments(argc, argv);
    /* Before the libraries start their threads. */
    MUST(place);
    pin(atoi(place) % 2);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    size_t room = strstr(test, "alltoall") ? size * ranks : size;
    out = buffer(room), in = buffer(room);

    if (strstr(test, "alltoall")) {
        /* The first makes every connection. */
        all_to_all(1);
        report(measure(all_to_all, share));
    } else if (strstr(test, "allreduce")) {
        report(measure(all_reduce, share));
    } else {
        MUST(ranks == 2);
        report(strstr(test, "mpi_lat") ? measure(ping_pong, share) / 2 : measure(flood, share));
    }
    return MPI_Finalize();
}
