/* The conductor's hold on a pair of ranks. A pair sleeps between jobs. One that fails is ended, and its next job
 * starts it anew. */
#include "bench.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

/* Seconds for a job, and for the first, which also starts a CUDA context. */
enum { JOB_LIMIT = 10, FIRST_LIMIT = 25, MOCK_LIMIT = 60, MAX_HANGS = 2 };

const char *kit;

static char *in_kit(const char *path)
{
    char *whole;
    MUST(asprintf(&whole, "%s/%s", kit, path) > 0);
    return whole;
}

int has_ucx(void)
{
    char *library = in_kit("ucx/lib/libucp.so.0");
    int found = !access(library, R_OK);
    free(library);
    return found;
}

static void become_rank(const struct pair *pair, int rank, int conductor, int peer)
{
    char *libraries = in_kit(pair->is_ucx ? "ucx/lib" : "lib"), *rest = getenv("LD_LIBRARY_PATH"), *path, words[3][12];
    MUST(!prctl(PR_SET_PDEATHSIG, SIGKILL));
    MUST(asprintf(&path, "%s%s%s", libraries, rest && *rest ? ":" : "", rest ? rest : "") > 0);
    setenv("LD_LIBRARY_PATH", path, 1);
    setenv("UCX_NET_DEVICES", "lo", 1);
    if (pair->tls)
        setenv("UCX_TLS", pair->tls, 1);
    /* Else it also looks where it was installed. */
    if (pair->is_ucx)
        setenv("UCX_MODULE_DIR", in_kit("ucx/lib/ucx"), 1);
    if (pair->forces_ipc_gets)
        setenv("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on", 1);
    /* UCX logs to standard output, which is for the table. */
    MUST(dup2(STDERR_FILENO, STDOUT_FILENO) >= 0 && !fcntl(conductor, F_SETFD, 0) && !fcntl(peer, F_SETFD, 0));
    sprintf(words[0], "%d", rank), sprintf(words[1], "%d", conductor), sprintf(words[2], "%d", peer);
    execl(in_kit("bin/bench"), "bench", "rank", words[0], words[1], words[2], libraries, NULL);
    perror("cannot start a rank");
    _exit(1);
}

static void start(struct pair *pair)
{
    int between[2], control[2];
    MUST(!socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, between));
    for (int rank = 0; rank < 2; rank++) {
        MUST(!socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, control) && (pair->pids[rank] = fork()) >= 0);
        if (!pair->pids[rank])
            become_rank(pair, rank, control[1], between[rank]);
        close(control[1]), close(between[rank]);
        pair->sockets[rank] = control[0];
    }
}

/* Waits a while for a rank's end. One that is stuck in the driver may never have one. */
static int reap(pid_t pid, double seconds, int *status)
{
    for (double end = now() + seconds; now() < end; usleep(2000))
        if (waitpid(pid, status, WNOHANG))
            return 1;
    return 0;
}

void stop(struct pair *pair)
{
    int status;
    if (!pair->pids[0])
        return;
    close(pair->sockets[0]), close(pair->sockets[1]);
    for (int rank = 0; rank < 2; rank++) {
        if (!reap(pair->pids[rank], 1, &status)) {
            kill(pair->pids[rank], SIGKILL);
            reap(pair->pids[rank], 2, &status);
        } else if (WIFSIGNALED(status)) {
            fprintf(stderr, "rank %d: %s\n", rank, strsignal(WTERMSIG(status)));
        }
        pair->pids[rank] = 0;
    }
}

static void add(struct result *sum, const struct result *part)
{
    sum->seconds = part->seconds > sum->seconds ? part->seconds : sum->seconds;
    sum->counts.calls += part->counts.calls, sum->counts.bytes_ipc += part->counts.bytes_ipc;
    for (int i = 0; i < MAX_FUNCTIONS; i++)
        sum->counts.by_function[i] += part->counts.by_function[i];
    if (part->counts.pinned_peak > sum->counts.pinned_peak)
        sum->counts.pinned_peak = part->counts.pinned_peak;
}

static int fail(struct pair *pair, const struct job *job, const char *how)
{
    snprintf(pair->fault, sizeof pair->fault, "%s %s", pair->is_ucx ? "UCX" : "rucx", how);
    stop(pair);
    fprintf(stderr, "%s with UCX_TLS=%s, at %s\n", pair->fault, pair->tls ? pair->tls : "all", size_name(job->size));
    return 0;
}

int perform(struct pair *pair, const struct job *job, struct result *result)
{
    double end = now() + (is_mock() ? MOCK_LIMIT : pair->pids[0] ? JOB_LIMIT : FIRST_LIMIT);
    struct pollfd ranks[2];

    if (pair->hangs >= MAX_HANGS)
        return 0;
    if (!pair->pids[0])
        start(pair);
    for (int rank = 0; rank < 2; rank++) {
        ranks[rank] = (struct pollfd){.fd = pair->sockets[rank], .events = POLLIN};
        if (send(ranks[rank].fd, job, sizeof *job, MSG_NOSIGNAL) != sizeof *job)
            return fail(pair, job, "failed");
    }
    *result = (struct result){0};
    while (ranks[0].fd >= 0 || ranks[1].fd >= 0) {
        if (now() > end)
            return pair->hangs++, fail(pair, job, "hung");
        if (poll(ranks, 2, 1000) <= 0)
            continue;
        for (int rank = 0; rank < 2; rank++) {
            struct result part;
            if (!ranks[rank].revents)
                continue;
            if (read(ranks[rank].fd, &part, sizeof part) != sizeof part)
                return fail(pair, job, "failed");
            add(result, &part);
            ranks[rank].fd = -1;
        }
    }
    return 1;
}

/* It lasts until the next call. */
const char *size_name(size_t size)
{
    static char name[32];
    int power = size >= MIB ? 2 : size >= KIB;
    snprintf(name, sizeof name, "%zu %s", size >> 10 * power, (const char *[]){"B", "KiB", "MiB"}[power]);
    return name;
}
