/* Preloaded before rucx, so that an idle rank gives its core away. MPICH has no setting for that,
 * and the checks run many more ranks than there are cores. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>

unsigned ucp_worker_progress(void *worker)
{
    static unsigned (*progress)(void *);
    static __thread unsigned idle;

    if (!progress)
        progress = (unsigned (*)(void *))dlsym(RTLD_NEXT, "ucp_worker_progress");
    unsigned events = progress(worker);
    idle = events ? 0 : idle + 1;
    if (idle > 16)
        sched_yield();
    return events;
}
