/* On the mock driver: the calls that both processes together make for one message, once all caches are warm, and the
 * most memory that one of them has pinned. With default settings, UCX has the lower of its plain and tuned counts.
 *
 * How often a library polls depends on the GPU's speed, and not on the library. So the mock's copies end at the first
 * poll here. A wait then costs one call, whether it polls or blocks, and every call counts. */
#include "bench.h"

#define MAX_PINNED (64 * MIB)

enum { DEFAULT, POSIX, TCP, LANES };

static const char *const transports[LANES] = {NULL, "posix,cuda_copy", "tcp,cuda_copy"};

enum rule {
    /* No more calls than UCX. */
    CALLS,
    /* The same, and the mock must have seen the payload go by IPC. */
    CALLS_BY_IPC,
    /* Only the bound on pinned memory, which holds for every row. UCX does not run. */
    PINNED_ONLY,
    /* UCX must make none, which shows that its cache of memory types works as it would on a GPU. */
    REPORTED,
};

static const struct row {
    const char *name;
    int lane;
    enum rule rule;
    struct job job;
} rows[] = {
    {"Device to device", DEFAULT, CALLS, {LONE, DEVICE, DEVICE, 8, 64}},
    {"Device to device by IPC", DEFAULT, CALLS_BY_IPC, {LONE, DEVICE, DEVICE, 64 * KIB, 64}},
    {"Device to device by IPC", DEFAULT, CALLS_BY_IPC, {LONE, DEVICE, DEVICE, 16 * MIB, 2}},
    {"Device to host", DEFAULT, CALLS, {LONE, DEVICE, HOST, 8, 64}},
    {"Device to host", DEFAULT, CALLS, {LONE, DEVICE, HOST, 64 * KIB, 64}},
    {"Device to host", DEFAULT, CALLS, {LONE, DEVICE, HOST, 16 * MIB, 2}},
    {"1,000 scattered gets, each", DEFAULT, CALLS_BY_IPC, {SCATTER, DEVICE, DEVICE, 64 * KIB, 1}},
    {"1,000 scattered gets with a `memh`, each", DEFAULT, CALLS_BY_IPC, {SCATTER_MEMH, DEVICE, DEVICE, 64 * KIB, 1}},
    {"Host to host", DEFAULT, REPORTED, {LONE, HOST, HOST, 8, 64}},
    {"Host to host", DEFAULT, REPORTED, {LONE, HOST, HOST, 16 * MIB, 2}},
    {"Staged over `posix`", POSIX, CALLS, {LONE, DEVICE, DEVICE, 8, 64}},
    {"Staged over `posix`", POSIX, CALLS, {LONE, DEVICE, DEVICE, 64 * KIB, 64}},
    {"Staged over `posix`", POSIX, CALLS, {LONE, DEVICE, DEVICE, 16 * MIB, 2}},
    {"Staged over `posix`", POSIX, PINNED_ONLY, {LONE, DEVICE, DEVICE, SPAN, 1}},
    {"Staged over `tcp`", TCP, CALLS, {LONE, DEVICE, DEVICE, 8, 64}},
    {"Staged over `tcp`", TCP, CALLS, {LONE, DEVICE, DEVICE, 64 * KIB, 64}},
    {"Staged over `tcp`", TCP, CALLS, {LONE, DEVICE, DEVICE, 16 * MIB, 2}},
    {"Staged over `tcp`", TCP, PINNED_ONLY, {LONE, DEVICE, DEVICE, SPAN, 1}},
};

static double messages(const struct row *row) { return row->job.steps * messages_per_step(row->job.test); }

/* The table has the totals, and the log says which functions make them up. */
static int count(const struct row *row, struct pair *pair, struct counts *counts)
{
    struct result result;
    for (int runs = row->rule == PINNED_ONLY ? 1 : 2; runs > 0; runs--)
        if (!perform(pair, &row->job, &result))
            return 0;
    *counts = result.counts;
    uint64_t others = counts->calls;
    fprintf(stderr, "%s, %s: %s calls", row->name, size_name(row->job.size), pair->forces_ipc_gets ? "tuned UCX" : pair->is_ucx ? "UCX" : "rucx");
    for (int i = 0; i < MAX_FUNCTIONS; others -= counts->by_function[i++])
        if (counts->by_function[i])
            fprintf(stderr, " %s %.4g,", counted_functions[i], counts->by_function[i] / messages(row));
    fprintf(stderr, " others %.4g\n", others / messages(row));
    return 1;
}

/* What is wrong with rucx's counts, whatever UCX's are. */
static const char *fault(const struct row *row, const struct counts *ours)
{
    if (ours->pinned_peak > MAX_PINNED)
        return "more than 64 MiB is pinned";
    if (row->rule == PINNED_ONLY && !ours->pinned_peak)
        return "nothing is pinned";
    if (row->rule == CALLS_BY_IPC && ours->bytes_ipc != messages(row) * row->job.size)
        return "it did not go by IPC";
    return row->lane != DEFAULT && ours->bytes_ipc ? "it went by IPC" : NULL;
}

int compare_counts(void)
{
    struct pair rucx = {0}, ucx = {.is_ucx = 1}, tuned = {.is_ucx = 1, .tls = "posix,cuda", .forces_ipc_gets = 1};
    int passed = 0, failed = 0, skipped = 0;

    if (!is_mock()) {
        fputs("only the mock driver counts calls: put its folder in LD_LIBRARY_PATH\n", stderr);
        return 2;
    }
    setenv("CUMOCK_DELAY", "0", 1);
    puts("| Message | Calls of rucx | Calls of UCX | MiB that rucx has pinned | Verdict |\n|---|---|---|---|---|");
    for (const struct row *row = rows; row < rows + COUNT(rows); row++) {
        struct counts ours = {0}, theirs = {0}, others;
        if (rucx.tls != transports[row->lane]) {
            stop(&rucx), stop(&ucx);
            rucx.tls = ucx.tls = transports[row->lane];
        }
        const char *wrong = count(row, &rucx, &ours) ? fault(row, &ours) : rucx.fault;
        int wants_ucx = row->rule != PINNED_ONLY, has_theirs = wants_ucx && has_ucx() && count(row, &ucx, &theirs);
        if (!wrong && wants_ucx && has_ucx() && !has_theirs)
            wrong = ucx.fault;
        if (!wrong && row->rule == REPORTED && theirs.calls)
            wrong = "UCX asks the driver about host buffers";
        if (has_theirs && row->lane == DEFAULT && row->rule != REPORTED && count(row, &tuned, &others) &&
            others.calls < theirs.calls)
            theirs = others;
        if (!wrong && has_theirs && row->rule != REPORTED && ours.calls > theirs.calls)
            wrong = "more calls than UCX";

        printf("| %s, %s | %.5g | ", row->name, size_name(row->job.size), ours.calls / messages(row));
        if (has_theirs)
            printf("%.5g ", theirs.calls / messages(row));
        printf("| %.0f | ", (double)ours.pinned_peak / MIB);
        if (wrong)
            printf("FAILED: %s |\n", wrong), failed++;
        else if (wants_ucx && !has_theirs)
            puts("skipped: there is no UCX |"), skipped++;
        else if (row->rule == REPORTED)
            puts("only reported |");
        else
            puts("ok |"), passed++;
    }
    stop(&rucx), stop(&ucx), stop(&tuned);
    printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped);
    return failed > 0;
}
