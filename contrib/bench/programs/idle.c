/* What 1,000 idle peers cost a worker. Each has swapped enough messages with it to go round a ring in shared memory.
 *   idle_memory: the resident bytes for each.
 *   idle_latency: the latency of a pair whose ends have such peers, over that of a pair in the same processes that has none. */
#include "ucp.h"

#include "loops.h"

#include <sys/resource.h>

/* The peers are workers in processes of their own, so that their memory does not count and their descriptors fit. */
enum { HOLDERS = 10, PEERS_EACH = 100, CHATS = 256, CHAT_SIZE = 256, SLICES = 15 };

static void chat(link_t link, int starts)
{
    static char text[CHAT_SIZE];
    request_t requests[CHATS];

    for (int turn = 0; turn < 2; turn++) {
        for (int i = 0; i < CHATS; i++)
            if (turn == starts)
                post_receive(&link, &requests[i], text, sizeof text);
            else
                post_send(&link, &requests[i], text, sizeof text);
        for (int i = 0; i < CHATS; i++)
            await(&link, &requests[i], 1);
    }
}

static void hold_peers(int socket)
{
    ucp_context_h context = open_context(0);
    for (int i = 0; i < PEERS_EACH; i++)
        chat(join(open_worker(context), socket), 0);
    for (;;)
        pause();
}

static double resident(void)
{
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    char line[256];
    long kib = 0;
    while (file && fgets(line, sizeof line, file) && sscanf(line, "Rss: %ld", &kib) != 1)
        ;
    MUST(kib && !fclose(file));
    return kib * 1024.0;
}

static double slice(link_t link)
{
    peer = link;
    return measure(ping_pong, share);
}

int main(int argc, char **argv)
{
    struct rlimit files;
    int socket = -1, sockets[HOLDERS], holders[HOLDERS];
    double before = 0, ratios[SLICES];

    read_arguments(argc, argv);
    MUST(!getrlimit(RLIMIT_NOFILE, &files));
    files.rlim_cur = files.rlim_max;
    MUST(!setrlimit(RLIMIT_NOFILE, &files));
    is_test("idle_latency") ? (void)(socket = become_pair()) : pin(0);
    for (int i = 0; i < HOLDERS; i++)
        if (!(holders[i] = fork_with_socket(&sockets[i])))
            hold_peers(sockets[i]);

    ucp_context_h context = open_context(0);
    ucp_worker_h crowded = open_worker(context);
    for (int i = 0; i < HOLDERS * PEERS_EACH; i++) {
        chat(join(crowded, sockets[i / PEERS_EACH]), 1);
        /* The first peer brings the code and the buffers that all share. */
        if (i == 0)
            before = resident();
    }
    /* Long enough for every worker's timers to stop, and for sessions to free their copies. */
    for (double end = now() + 3.2; now() < end; usleep(100))
        ucp_worker_progress(crowded);

    if (socket < 0) {
        report((resident() - before) / (HOLDERS * PEERS_EACH - 1));
    } else {
        link_t with = join(crowded, socket), without = join(open_worker(context), socket);
        out = buffer(size), in = buffer(size);
        length /= 4;
        for (int i = 0; i < SLICES; i++)
            ratios[i] = slice(with) / slice(without);
        report(median(ratios, SLICES));
        meet(socket);
    }
    /* Their end takes a while, and must not disturb the next measurement. */
    signal(SIGCHLD, SIG_DFL);
    for (int i = 0; i < HOLDERS; i++)
        kill(holders[i], SIGKILL);
    await_children();
    _exit(0);
}
