/* Preloaded, so that an idle rank gives its core away: the checks run many more ranks
 * than there are cores. It sleeps, since on a busy machine each yield loses whole time slices. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>

static __thread unsigned idle;

static void nap(void)
{
    if (++idle % 16 == 0)
        usleep(idle < 4096 ? idle / 16 : 256);
}

int sched_yield(void)
{
    nap();
    return 0;
}

unsigned ucp_worker_progress(void *worker)
{
    static unsigned (*progress)(void *);

    if (!progress)
        progress = (unsigned (*)(void *))dlsym(dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD), "ucp_worker_progress");
    unsigned events = progress(worker);
    if (events)
        idle = 0;
    else
        nap();
    return events;
}
