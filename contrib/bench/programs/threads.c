/* The message rate of two threads over that of one. Each has a worker of the same context, which sends to itself. */
#include "ucp.h"

#include <pthread.h>

enum { SLICES = 15, BATCH = 256 };
static link_t links[2];
static pthread_barrier_t barrier;
/* By slice, by whether both ran, and by thread. */
static double rates[SLICES][2][2];

static double rate(link_t link, char *out, char *in)
{
    double start = now(), time;
    long count = 0;
    do {
        for (int i = 0; i < BATCH; i++, count++) {
            request_t receive, send;
            post_receive(&link, &receive, in, size);
            post_send(&link, &send, out, size);
            finish(&link, &send);
            finish(&link, &receive);
        }
    } while ((time = now() - start) < length / 4);
    return count / time;
}

static void *run(void *own)
{
    int side = (link_t *)own - links;
    pin(side);
    char *out = buffer(size), *in = buffer(size);
    for (int slice = 0; slice < SLICES; slice++)
        for (int both = 0; both < 2; both++) {
            pthread_barrier_wait(&barrier);
            if (both || side == slice % 2)
                rates[slice][both][side] = rate(links[side], out, in);
        }
    return NULL;
}

int main(int argc, char **argv)
{
    double ratios[SLICES];
    pthread_t other;

    read_arguments(argc, argv);
    ucp_context_h context = open_context(1);
    /* One thread makes both, so that they lie side by side on its heap. */
    for (int side = 0; side < 2; side++)
        links[side] = join(open_worker(context), -1);
    MUST(!pthread_barrier_init(&barrier, NULL, 2) && !pthread_create(&other, NULL, run, &links[1]));
    run(&links[0]);
    MUST(!pthread_join(other, NULL));
    for (int slice = 0; slice < SLICES; slice++)
        ratios[slice] = (rates[slice][1][0] + rates[slice][1][1]) / rates[slice][0][slice % 2];
    report(median(ratios, SLICES));
    _exit(0);
}
