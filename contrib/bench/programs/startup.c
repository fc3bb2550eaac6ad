/* The seconds from two processes' first call of the library until a message from one has reached the other. */
#include "ucp.h"

#include "loops.h"

int main(int argc, char **argv)
{
    read_arguments(argc, argv);
    int socket = become_pair();
    in = out = buffer(size);
    meet(socket);

    double start = now();
    peer = join(open_worker(open_context(0)), socket);
    rank ? send_now(out, size) : receive_now(in, size);
    report(now() - start);
    share(0);
    leave(socket);
}
