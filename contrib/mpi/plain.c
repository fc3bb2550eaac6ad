/* What a program can see of its host and its launch, which `rucx run` must leave as it is. All ranks
 * must be on one host. Usage: plain [unreceived | spawn [DIRECTORY_OF_THIS_PROGRAM]] */
#include <mpi.h>

#include "expect.h"

#define WORLD MPI_COMM_WORLD

static void ranks_share_a_host_and_a_window(void)
{
    MPI_Comm host;
    MPI_Win window;
    MPI_Aint bytes;
    int count, unit, *own, *theirs;

    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &count);
    EXPECT(count == size);
    MPI_Win_allocate_shared(sizeof *own, sizeof *own, MPI_INFO_NULL, host, &own, &window);
    MPI_Win_shared_query(window, (rank + 1) % size, &bytes, &unit, &theirs);
    EXPECT(own && theirs && bytes >= (MPI_Aint)sizeof *own);
    MPI_Win_fence(0, window);
    *theirs = 100 + rank;
    MPI_Win_fence(0, window);
    EXPECT(*own == 100 + (rank + size - 1) % size);
    MPI_Win_free(&window);
    MPI_Comm_free(&host);
}

/* Each rank names the edge that leaves the next one, so the ranks must tell each other. */
static void a_graph_can_be_distributed(void)
{
    int from = (rank + 1) % size, to = (rank + 2) % size, one = 1, source, target;
    MPI_Comm ring;

    for (int round = 0; round < 20; round++) {
        MPI_Dist_graph_create(WORLD, 1, &from, &one, &to, &one, MPI_INFO_NULL, 0, &ring);
        MPI_Dist_graph_neighbors(ring, 1, &source, &(int){0}, 1, &target, &(int){0});
        EXPECT(source == (rank + size - 1) % size && target == from);
        MPI_Comm_free(&ring);
    }
}

static void a_window_over_own_memory_works(void)
{
    int word = -1;
    MPI_Win window;

    MPI_Win_create(&word, sizeof word, sizeof word, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(&rank, 1, MPI_INT, (rank + 1) % size, 0, 1, MPI_INT, window);
    MPI_Win_fence(0, window);
    EXPECT(word == (rank + size - 1) % size);
    MPI_Win_free(&window);
}

/* Rank 0 waits for its launcher, with no request open, while more than its budget is sent to it. */
static void sends_end_while_their_receiver_finalizes(void)
{
    static char bytes[4000];

    for (int i = 0; rank == 1 && i < 2000; i++)
        MPI_Send(bytes, sizeof bytes, MPI_CHAR, 0, 0, WORLD);
}

static void a_child_without_ucx_gets_none(void)
{
    char line[4200];
    int lines = 0;
    FILE *maps = popen("cat /proc/self/maps", "r");

    for (EXPECT(maps); fgets(line, sizeof line, maps); lines++)
        EXPECT(!strstr(line, "/libuc"));
    EXPECT(pclose(maps) == 0 && lines > 0);
}

/* Both the parents and the spawned ranks come here. */
static void meet(MPI_Comm others)
{
    int one = 1, sum, count;

    expect_only_rucx();
    MPI_Comm_remote_size(others, &count);
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, others);
    EXPECT(sum == count);
    MPI_Comm_disconnect(&others);
}

/* Only the root's command counts, so the others give one that cannot be read. */
static void spawn_parent(char *program, const char *directory)
{
    char *arguments[] = {"--parent", NULL};
    MPI_Info info = MPI_INFO_NULL;
    MPI_Comm others;

    if (directory) {
        MPI_Info_create(&info);
        MPI_Info_set(info, "path", directory);
        program = strrchr(program, '/') + 1;
    }
    MPI_Comm_spawn(rank == 1 ? program : (char *)8, arguments, 1, info, 1, WORLD, &others, MPI_ERRCODES_IGNORE);
    meet(others);
    if (directory)
        MPI_Info_free(&info);
}

static void spawn_leaves(char *program)
{
    char *programs[] = {program, program};
    MPI_Info infos[] = {MPI_INFO_NULL, MPI_INFO_NULL};
    MPI_Comm others;

    MPI_Comm_spawn_multiple(2, programs, MPI_ARGVS_NULL, (int[]){1, 1}, infos, 0, WORLD, &others, MPI_ERRCODES_IGNORE);
    meet(others);
}

int main(int argc, char **argv)
{
    MPI_Comm parents;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    MPI_Comm_get_parent(&parents);
    if (parents != MPI_COMM_NULL) {
        EXPECT(size == 1 ? argc == 2 && !strcmp(argv[1], "--parent") : argc == 1);
        if (size == 1)
            spawn_leaves(argv[0]);
        meet(parents);
        return MPI_Finalize();
    }
    if (argc > 1 && !strcmp(argv[1], "unreceived")) {
        sends_end_while_their_receiver_finalizes();
    } else if (argc > 1) {
        spawn_parent(argv[0], argv[2]);
    } else {
        ranks_share_a_host_and_a_window();
        a_graph_can_be_distributed();
        a_window_over_own_memory_works();
        a_child_without_ucx_gets_none();
    }
    expect_only_rucx();
    MPI_Finalize();
    if (rank == 0)
        printf("checks passed on %d ranks\n", size);
    return 0;
}
