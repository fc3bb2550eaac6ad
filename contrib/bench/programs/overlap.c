/* The share of a message that has arrived when both ends have computed for a while, with no call since they posted it. */
#include "ucp.h"

#include "loops.h"

static const double COMPUTATION = 0.5;

int main(int argc, char **argv)
{
    request_t request;
    size_t arrived = 0;

    read_arguments(argc, argv);
    int socket = become_pair();
    char *bytes = memset(buffer(size), rank, size);
    peer = join(open_worker(open_context(0)), socket);
    share(0);

    rank ? post_send(&peer, &request, bytes, size) : post_receive(&peer, &request, bytes, size);
    double end = now() + COMPUTATION;
    while (now() < end)
        ;
    for (size_t at = PAGE - 1; at < size; at += PAGE)
        arrived += ((volatile char *)bytes)[at];
    /* The sender must not help before the receiver has looked. */
    meet(socket);
    finish(&peer, &request);
    read_payload(bytes, 1);
    report((double)arrived / (size / PAGE));
    share(0);
    leave(socket);
}
