/* Prints the nanoseconds of a call into another library, bound lazily. Before glibc 2.35, any audit library can
 * send each such call through the loader. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROUNDS = 20, CALLS = 100000 };

static double now(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

/* Build it with -fno-builtin, or the compiler makes no call. */
int main(void)
{
    double best = 1e18;
    volatile long sum = 0;

    for (int round = 0; round < ROUNDS; round++) {
        double start = now();
        for (long i = 0; i < CALLS; i++)
            sum = labs(i);
        double took = now() - start;
        best = took < best ? took : best;
    }
    printf("%.1f\n", best / CALLS);
    return sum != CALLS - 1;
}
