/* What the programs share. Each is run as PROGRAM TEST SIZE MILLISECONDS CPU CPU, and prints one figure. */
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MUST(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition), _exit(1)))

enum { PAGE = 4096, MAX_ADDRESS = 4096 };

static const char *test;
static size_t size;
/* The seconds that a figure should take to measure. */
static double length;
static int cpus[2];
/* Rank 0 leads and reports. */
static int rank;

static inline void read_arguments(int argc, char **argv)
{
    if (argc != 6) {
        fprintf(stderr, "usage: %s TEST SIZE MILLISECONDS CPU CPU\n", argv[0]);
        exit(2);
    }
    test = argv[1], size = atol(argv[2]), length = atof(argv[3]) / 1000;
    cpus[0] = atoi(argv[4]), cpus[1] = atoi(argv[5]);
}

static inline int is_test(const char *name) { return !strcmp(test, name); }

static inline void report(double figure)
{
    if (rank == 0)
        printf("figure %.9g\n", figure);
    fflush(stdout);
}

static inline double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* Confines this thread, and those that it starts, to the CPU of `side`. */
static inline void pin(int side)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpus[side], &set);
    MUST(!sched_setaffinity(0, sizeof set, &set));
}

/* Ordinary memory, already faulted in. */
static inline char *buffer(size_t len)
{
    char *bytes = aligned_alloc(PAGE, len / PAGE * PAGE + PAGE);
    MUST(bytes);
    return memset(bytes, 0x3f, len);
}

/* Forks a child that dies with its parent. Both get their end of a socket. */
static inline int fork_with_socket(int *socket)
{
    int ends[2], child;
    MUST(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) && (child = fork()) >= 0);
    MUST(child || !prctl(PR_SET_PDEATHSIG, SIGKILL));
    close(ends[!!child]);
    *socket = ends[!child];
    return child;
}

static inline void end_if_child_failed(int signal, siginfo_t *child, void *context)
{
    (void)signal, (void)context;
    if (child->si_code != CLD_EXITED || child->si_status)
        _exit(1);
}

static inline void end_with_failing_child(void)
{
    struct sigaction action = {.sa_sigaction = end_if_child_failed, .sa_flags = SA_SIGINFO | SA_RESTART | SA_NOCLDSTOP};
    MUST(!sigaction(SIGCHLD, &action, NULL));
}

/* Becomes two pinned ranks, and returns the socket between them. */
static inline int become_pair(void)
{
    int socket;
    end_with_failing_child();
    pin(1);
    rank = !fork_with_socket(&socket);
    pin(rank);
    return socket;
}

static inline void swap(int socket, const void *ours, size_t len, void *theirs, size_t room)
{
    MUST(write(socket, ours, len) > 0 && read(socket, theirs, room) > 0);
}

/* Sleeps until the other end of `socket` is here too. */
static inline void meet(int socket)
{
    char byte = 0;
    swap(socket, &byte, 1, &byte, 1);
}

static inline int await_children(void)
{
    int status, failed = 0;
    while (wait(&status) > 0)
        failed |= status != 0;
    return failed;
}

static inline int by_value(const void *a, const void *b)
{
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static inline double median(double *values, int count)
{
    qsort(values, count, sizeof *values, by_value);
    return values[count / 2];
}

/* The seconds of one step of `loop`, on rank 0. Growing runs find the count that fills `length`, and one such warms up.
 * `share` returns rank 0's count on every rank, once all are ready. */
static inline double measure(void (*loop)(long), long (*share)(long))
{
    double step = 0;
    long count = 1;
    for (int full_runs = 0, is_full = 0; (count = share(count));) {
        double start = now();
        loop(count);
        step = (now() - start) / count;
        long wanted = length / step + 1;
        if (is_full && count * 3 >= wanted && ++full_runs == 2)
            count = 0;
        else
            count = (is_full = wanted <= count * 16) ? wanted : count * 16;
    }
    return step;
}
