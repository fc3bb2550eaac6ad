/* The GPU benchmark. A conductor starts pairs of ranks, each on one library, and hands them jobs in turn. The loader
 * decides whether rucx or UCX carries a pair's messages, so both run the same code. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <time.h>
#include <unistd.h>

#define MUST(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition), _exit(1)))
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
/* The most bytes that a job reads, and that it writes. Far more than a GPU caches. */
#define SPAN (256 * MIB)

static inline double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

enum place { HOST, PINNED, DEVICE, PLACES };

enum test {
    /* A step is one tagged message, with a window of them in flight. */
    STREAM,
    /* The same, but its receive is posted first and nothing else is in flight. */
    LONE,
    /* A step is a message and its echo. */
    PING_PONG,
    /* A step is GETS gets from scattered places to scattered places, all posted before the first wait. */
    SCATTER,
    /* The same, and each names the registration of its local buffer. */
    SCATTER_MEMH,
    /* A step is one cuMemcpyAsync within rank 0, over the buffers that STREAM would use. */
    BARE,
};

enum { GETS = 1000, MAX_WINDOW = 8, MAX_FUNCTIONS = 32 };

struct job {
    enum test test;
    enum place from, to;
    size_t size;
    long steps;
};

/* The number of buffers that a job goes round. It must have at least as many steps. */
static inline int window(const struct job *job)
{
    size_t fit = SPAN / job->size;
    return job->test != STREAM && job->test != BARE ? 1 : fit > MAX_WINDOW ? MAX_WINDOW : (int)fit;
}

static inline long messages_per_step(enum test test)
{
    return test == PING_PONG ? 2 : test == SCATTER || test == SCATTER_MEMH ? GETS : 1;
}

/* What the mock driver has counted. All zero on a real one. */
struct counts {
    uint64_t calls, by_function[MAX_FUNCTIONS], bytes_ipc, pinned_peak;
};

struct result {
    double seconds;
    struct counts counts;
};

/* cuda.c: the driver. Every failure ends the process. */
extern const char *const counted_functions[MAX_FUNCTIONS];
int is_mock(void);
void start_driver(void);
void start_context(void);
void describe_gpu(void);
char *allocate(enum place place, size_t len);
/* Writes, or checks, the words that belong at `offset` of the payload with that seed. */
void fill(enum place place, char *buffer, size_t len, uint64_t seed);
int holds(enum place place, const char *buffer, size_t len, uint64_t seed, size_t offset);
void start_copy(char *to, const char *from, size_t len);
void finish_copies(void);
struct counts read_counts(void);

/* rank.c: does the jobs that come from `conductor`, until that closes. */
void serve(int rank, int conductor, int peer, const char *libraries);

/* pair.c */
struct pair {
    int is_ucx;
    /* UCX_TLS, or NULL for the default. */
    const char *tls;
    /* UCX gets by IPC only on a GPU with NVLink, unless it is told to. */
    int forces_ipc_gets;
    pid_t pids[2];
    int sockets[2], hangs;
    /* Why it last failed. */
    char fault[80];
};

/* The folder that has `lib`, and perhaps `ucx/lib`. */
extern const char *kit;
int has_ucx(void);
/* Starts the pair if need be. On failure it ends the pair, and returns 0. */
int perform(struct pair *pair, const struct job *job, struct result *result);
void stop(struct pair *pair);
const char *size_name(size_t size);

/* speed.c and counts.c: each prints a Markdown table and its tally, and returns the exit status. */
int compare_speed(double seconds, int is_small);
int compare_counts(void);
