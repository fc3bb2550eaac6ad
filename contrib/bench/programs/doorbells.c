/* The doorbells that the mock fabric counts for a burst of sends and the wait for them: the median of many bursts. */
#include "ucp.h"

#include "loops.h"

#include <dlfcn.h>

enum { BURSTS = 101 };

int main(int argc, char **argv)
{
    request_t requests[WINDOW];
    double counts[BURSTS];

    read_arguments(argc, argv);
    int socket = become_pair();
    in = out = buffer(size);
    peer = join(open_worker(open_context(0)), socket);
    uint64_t (*doorbells)(void) = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibmock_doorbell_count");
    MUST(doorbells);

    for (int burst = 0; burst < BURSTS; burst++) {
        uint64_t before = doorbells();
        for (int i = 0; i < WINDOW; i++)
            rank ? post_receive(&peer, &requests[i], in, size) : post_send(&peer, &requests[i], out, size);
        for (int i = 0; i < WINDOW; i++)
            await(&peer, &requests[i], 1);
        counts[burst] = doorbells() - before;
        rank ? post_send(&peer, requests, out, size) : post_receive(&peer, requests, in, size);
        await(&peer, requests, 1);
    }
    MUST(median(counts, BURSTS) > 0 || rank);
    report(median(counts, BURSTS));
    leave(socket);
}
