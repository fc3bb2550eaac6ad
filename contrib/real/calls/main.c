/* Usage: calls rucx|ucx FIRST_SEED COUNT
 * Plays each seed in a process of its own. Every line starts with its seed, and the last tells how the run ended. */
#include "calls.h"

#include <stdarg.h>
#include <sys/wait.h>
#include <unistd.h>

bool strict;
unsigned char noise[NOISE];
static unsigned long seed;
static unsigned short state[3], trunk[3];

size_t below(size_t limit)
{
    return (size_t)(erand48(state) * limit);
}

void branch_off(void)
{
    memcpy(trunk, state, sizeof state);
}

void rejoin(void)
{
    memcpy(state, trunk, sizeof state);
    below(1);
}

bool one_in(size_t times)
{
    return below(times) == 0;
}

size_t some_length(void)
{
    switch (below(8)) {
    case 0: return below(2);
    case 1 ... 3: return below(100);
    case 4: return below(10000);
    case 5 ... 6: return (64u << below(9)) + 24 - below(80);
    default: return one_in(12) ? below(1u << 20) : (16384u << below(4)) + 24 - below(80);
    }
}

const unsigned char *some_noise(size_t length)
{
    return noise + below(NOISE - length);
}

void say(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    printf("%lu ", seed);
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
}

void must(const char *what, ucs_status_t status)
{
    if (status != UCS_OK) {
        say("! %s gives %d", what, status);
        _exit(1);
    }
}

/* Mixes a few of the features, while some workers make progress and others lag. */
static void play_round(void)
{
    void (*features[3])(void);
    for (size_t i = 0; i < COUNT(features); i++)
        features[i] = PICK(typeof(*features), tag_step, tag_step, am_step, stream_step, rma_step);
    for (size_t i = 0; i < 2 * end_count; i++) {
        struct end *end = some_end();
        end->peer->side->tag_source = end;
    }
    size_t pace = PICK(size_t, 1, 3, 100);
    for (size_t steps = 5 + below(40); steps; steps--) {
        features[below(COUNT(features))]();
        if (one_in(pace))
            progress(&sides[below(side_count)]);
        /* Long enough for rucx's async thread to stand in. */
        if (one_in(150))
            usleep(10000);
    }
    tag_drain();
    stream_drain();
    rma_drain();
    settle();
}

static void play(void)
{
    /* Neighbouring seeds of a linear generator start alike. */
    uint64_t mixed = (seed + 1) * 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 31) * 0xbf58476d1ce4e5b9 >> 16;
    memcpy(state, &mixed, sizeof state);
    open_world();
    for (size_t rounds = 2 + below(3); rounds; rounds--) {
        if (end_count && one_in(2))
            close_link(false);
        if (!end_count || one_in(2))
            open_link();
        fact_step();
        play_round();
        if (one_in(6))
            rma_blocking();
    }
    while (end_count)
        close_link(end_count <= 2 && ends[0]->peer == ends[end_count - 1]);
    close_world();
}

int main(int argc, char **argv)
{
    if (argc != 4 || (!(strict = !strcmp(argv[1], "rucx")) && strcmp(argv[1], "ucx"))) {
        fprintf(stderr, "usage: %s rucx|ucx FIRST_SEED COUNT\n", argv[0]);
        return 2;
    }
    setlinebuf(stdout);
    for (size_t i = 0; i < NOISE; i++)
        noise[i] = below(256);
    seed = strtoul(argv[2], NULL, 10);
    for (unsigned long left = strtoul(argv[3], NULL, 10); left; left--, seed++) {
        int status;
        pid_t child = fork();
        if (child == 0) {
            alarm(60);
            play();
            exit(0);
        }
        if (child < 0 || waitpid(child, &status, 0) != child)
            return perror("cannot run a seed"), 1;
        if (status)
            say("! the run fails: %s", WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "see above");
        else
            say("the run ends");
    }
    return 0;
}
