/* The seconds for one tagged message through the UCX C API. */
#include "ucp.h"

#include "loops.h"

int main(int argc, char **argv)
{
    read_arguments(argc, argv);
    int socket = become_pair();
    peer = join(open_worker(open_context(0)), socket);
    report(measure_messages());
    leave(socket);
}
