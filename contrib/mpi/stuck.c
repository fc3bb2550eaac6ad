/* MPI jobs that never end by themselves.
 *   deadlock: ranks 0 and 1 both receive first, and ranks 2 and 3 both send a long message first.
 *             Rank 1 has sent with the wrong tag. Rank 4 waits in a barrier, and rank 5 probes.
 *   death:    rank 1 is killed while rank 0 waits for its message. */
#include <mpi.h>
#include <signal.h>
#include <string.h>

static char buffer[8 << 20];

int main(int count, char **words)
{
    int rank;
    MPI_Comm copy;

    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_dup(MPI_COMM_WORLD, &copy);
    MPI_Barrier(MPI_COMM_WORLD);
    if (!strcmp(words[1], "death") && rank == 1) {
        MPI_Recv(buffer, 8, MPI_BYTE, 0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        raise(SIGKILL);
    } else if (!strcmp(words[1], "death")) {
        MPI_Send(buffer, 8, MPI_BYTE, 1, 1, MPI_COMM_WORLD);
    }
    if (rank == 1)
        MPI_Send(buffer, 16, MPI_BYTE, 0, 8, MPI_COMM_WORLD);
    if (rank < 2)
        MPI_Recv(buffer, 64, MPI_BYTE, rank ^ 1, 7, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    else if (rank < 4)
        MPI_Send(buffer, sizeof buffer, MPI_BYTE, rank ^ 1, 9, MPI_COMM_WORLD);
    else if (rank == 4)
        MPI_Barrier(MPI_COMM_WORLD);
    else
        MPI_Probe(4, MPI_ANY_TAG, copy, MPI_STATUS_IGNORE);
    return MPI_Abort(MPI_COMM_WORLD, 1);
}
