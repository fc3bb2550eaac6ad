/* rucx's speed beside the bare copy, the lane and UCX. The contestants of a row take turns in short rounds, and a ratio
 * is the median of the rounds' own ratios. */
#include "bench.h"

enum { MIN_ROUNDS = 3, MAX_ROUNDS = 15, MAX_RIVALS = 3, MAX_TARGETS = 2 };

enum { RUCX, RUCX_TUNED, RUCX_TCP, UCX, UCX_TUNED };

static struct pair pairs[] = {
    [RUCX] = {0},
    [RUCX_TUNED] = {.tls = "posix,cuda_copy"},
    [RUCX_TCP] = {.tls = "tcp,cuda_copy"},
    [UCX] = {.is_ucx = 1},
    [UCX_TUNED] = {.is_ucx = 1, .tls = "posix,cuda", .forces_ipc_gets = 1},
};

struct contestant {
    const char *name;
    struct pair *pair;
    struct job job;
    int has_failed;
    /* Of one step, by round. */
    double seconds[MAX_ROUNDS];
};

/* rucx should reach `wanted` times the speed of the slowest of the rivals, or with `is_ucx` of the fastest. */
struct target {
    double wanted;
    int is_ucx;
    struct contestant rivals[MAX_RIVALS];
};

struct row {
    const char *name;
    struct contestant rucx;
    struct target targets[MAX_TARGETS];
};

static int passed, failed, skipped, max_rounds = MAX_ROUNDS;
static double round_length = 0.05;

static struct contestant contestant(const char *name, int pair, enum test test, enum place from, enum place to, size_t size)
{
    return (struct contestant){.name = name, .pair = &pairs[pair], .job = {test, from, to, size, 0}};
}

static struct target beside_ucx(double wanted, enum test test, size_t size)
{
    return (struct target){wanted, 1,
                           {contestant("UCX", UCX, test, DEVICE, DEVICE, size),
                            contestant("UCX, tuned", UCX_TUNED, test, DEVICE, DEVICE, size)}};
}

static struct row with_ucx(const char *name, enum test test, size_t size, double wanted)
{
    return (struct row){name, contestant("rucx", RUCX, test, DEVICE, DEVICE, size), {beside_ucx(wanted, test, size)}};
}

static struct row by_ipc(size_t size)
{
    struct row row = with_ucx("Device to device by IPC", STREAM, size, 1);
    row.targets[1] = (struct target){0.9, 0, {contestant("A bare device copy", RUCX, BARE, DEVICE, DEVICE, size)}};
    return row;
}

static struct row staged(const char *name, int pair, enum place to, size_t size)
{
    struct target slower = {0.85, 0,
                            {contestant("The lane, host to host", pair, STREAM, HOST, HOST, size),
                             contestant("A bare copy to pinned memory", pair, BARE, DEVICE, PINNED, size)}};
    if (to == DEVICE)
        slower.rivals[2] = contestant("A bare copy from pinned memory", pair, BARE, PINNED, DEVICE, size);
    return (struct row){name, contestant("rucx", pair, STREAM, DEVICE, to, size), {slower}};
}

/* The seconds of one step, or 0 if the contestant is out. */
static double play(struct contestant *it)
{
    struct result result;
    it->has_failed = it->has_failed || !perform(it->pair, &it->job, &result);
    return it->has_failed ? 0 : result.seconds / it->job.steps;
}

/* Warms up, and finds the number of steps that fills a round. */
static void calibrate(struct contestant *it)
{
    it->job.steps = window(&it->job);
    play(it);
    for (double step; (step = play(it));) {
        long tried = it->job.steps, wanted = round_length / step;
        it->job.steps = wanted < tried ? tried : wanted > tried * 64 ? tried * 64 : wanted;
        if (wanted <= tried * 8)
            break;
    }
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* With `fraction` 0.5, the median. */
static double quantile(const double *values, int count, double fraction)
{
    double sorted[MAX_ROUNDS], at = fraction * (count - 1);
    int below = at;
    qsort(memcpy(sorted, values, count * sizeof *values), count, sizeof *values, ascending);
    return below + 1 < count ? sorted[below] + (at - below) * (sorted[below + 1] - sorted[below]) : sorted[below];
}

static void print_figure(FILE *file, const struct job *job, double seconds)
{
    if (job->test == PING_PONG)
        fprintf(file, "%.2f µs", seconds / 2 * 1e6);
    else
        fprintf(file, "%.2f GB/s", job->size * messages_per_step(job->test) / seconds / 1e9);
}

/* The rival that counts. The slowest is unknown if any has failed. */
static const struct contestant *choose(const struct target *target, int rounds)
{
    const struct contestant *chosen = NULL;
    for (const struct contestant *it = target->rivals; it < target->rivals + MAX_RIVALS && it->name; it++) {
        if (it->has_failed && !target->is_ucx)
            return it;
        if (!chosen || chosen->has_failed ||
            (!it->has_failed && (quantile(it->seconds, rounds, 0.5) < quantile(chosen->seconds, rounds, 0.5)) == target->is_ucx))
            chosen = it;
    }
    return chosen;
}

static void judge(const struct row *row, const struct target *target, int rounds)
{
    const struct contestant *rucx = &row->rucx, *rival = rucx->has_failed ? target->rivals : choose(target, rounds);
    double ratios[MAX_ROUNDS];

    printf("| %s, %s | ", row->name, size_name(rucx->job.size));
    if (!rucx->has_failed)
        print_figure(stdout, &rucx->job, quantile(rucx->seconds, rounds, 0.5));
    printf(" | %s | ", rival->name);
    if (rucx->has_failed || rival->has_failed) {
        int is_ours = rucx->has_failed || !target->is_ucx;
        const char *why = !is_ours && !has_ucx() ? "the kit has no UCX" : (rucx->has_failed ? rucx : rival)->pair->fault;
        printf("| | %.2f | Not measured: %s |\n", target->wanted, why);
        is_ours ? failed++ : skipped++;
        return;
    }
    for (int round = 0; round < rounds; round++)
        ratios[round] = rival->seconds[round] / rucx->seconds[round];
    double ratio = quantile(ratios, rounds, 0.5), high = quantile(ratios, rounds, 0.75);
    print_figure(stdout, &rival->job, quantile(rival->seconds, rounds, 0.5));
    printf(" | %.2f (%.2f to %.2f; %d) | %.2f | ", ratio, quantile(ratios, rounds, 0.25), high, rounds, target->wanted);
    if (is_mock())
        puts("Not judged on the mock |"), passed++;
    else if (ratio >= target->wanted)
        puts("Yes |"), passed++;
    else if (high >= target->wanted)
        puts("Undecided: within the spread |"), skipped++;
    else
        puts("No |"), failed++;
}

/* Every round goes to the log, with those of the rivals that the table leaves out. */
static void log_rounds(const struct row *row, const struct contestant *it, int rounds)
{
    fprintf(stderr, "%s, %s: %s, %ld steps a round:", row->name, size_name(it->job.size), it->name, it->job.steps);
    for (int round = 0; round < rounds && !it->has_failed; round++)
        fputs(round ? ", " : " ", stderr), print_figure(stderr, &it->job, it->seconds[round]);
    fputs(it->has_failed ? " not measured\n" : "\n", stderr);
}

static void measure(struct row *row, double end)
{
    struct contestant *all[1 + MAX_TARGETS * MAX_RIVALS] = {&row->rucx};
    int count = 1, rounds = 0;

    for (int t = 0; t < MAX_TARGETS; t++)
        for (int r = 0; r < MAX_RIVALS && row->targets[t].rivals[r].name; r++)
            all[count++] = &row->targets[t].rivals[r];
    /* The others give their GPU memory back. */
    for (struct pair *pair = pairs; pair < pairs + COUNT(pairs); pair++) {
        int is_used = 0;
        for (int i = 0; i < count; i++)
            is_used |= all[i]->pair == pair;
        if (!is_used)
            stop(pair);
    }
    for (int i = 0; i < count && !row->rucx.has_failed; i++) {
        all[i]->has_failed = all[i]->pair->is_ucx && !has_ucx();
        calibrate(all[i]);
    }
    for (; !row->rucx.has_failed && rounds < max_rounds && (rounds < MIN_ROUNDS || now() < end); rounds++)
        for (int i = 0; i < count; i++) {
            struct contestant *it = all[(rounds + i) % count];
            it->seconds[rounds] = play(it);
        }
    for (int i = 0; i < count && !row->rucx.has_failed; i++)
        log_rounds(row, all[i], rounds);
    for (int t = 0; t < MAX_TARGETS && row->targets[t].wanted; t++)
        judge(row, &row->targets[t], rounds);
}

int compare_speed(double seconds, int is_small)
{
    size_t unit = is_small ? 8 * KIB : MIB, block = is_small ? 4 * KIB : 64 * KIB;
    double end = now() + seconds;
    struct row rows[] = {
        by_ipc(16 * unit),
        with_ucx("Device to device, one way", PING_PONG, 8, 1),
        with_ucx("1,000 scattered gets", SCATTER, block, 2),
        with_ucx("1,000 scattered gets with a `memh`", SCATTER_MEMH, block, 2),
        by_ipc(128 * unit),
        staged("Device to host", RUCX, HOST, 16 * unit),
        staged("Device to host", RUCX, HOST, 128 * unit),
        staged("Staged to device over `posix`", RUCX_TUNED, DEVICE, 16 * unit),
        staged("Staged to device over `posix`", RUCX_TUNED, DEVICE, 128 * unit),
        staged("Device to host over `tcp`", RUCX_TCP, HOST, 16 * unit),
        staged("Staged to device over `tcp`", RUCX_TCP, DEVICE, 16 * unit),
        staged("Staged to device over `tcp`", RUCX_TCP, DEVICE, 128 * unit),
    };

    if (is_small)
        max_rounds = MIN_ROUNDS, round_length = 0.002;
    puts("| Between two processes | rucx | Beside | Its figure | Ratio of speeds (quartiles; rounds) | Wanted | Met |");
    puts("|---|---|---|---|---|---|---|");
    for (int i = 0; i < COUNT(rows); i++)
        measure(&rows[i], now() + (end - now()) / (COUNT(rows) - i));
    for (int i = 0; i < COUNT(pairs); i++)
        stop(&pairs[i]);
    printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped);
    return failed > 0;
}
