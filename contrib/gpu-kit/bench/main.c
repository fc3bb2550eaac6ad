#include "bench.h"

static const char usage[] = "usage: bench speed KIT SECONDS [small]   measures rucx beside bare copies and UCX\n"
                            "       bench counts KIT                  counts their calls of the mock driver\n"
                            "       bench gpu                         describes the first GPU\n"
                            "       bench hold                        keeps the driver started, until it is killed\n";

int main(int argc, char **argv)
{
    const char *command = argc > 1 ? argv[1] : "";
    int is_small = argc == 5 && !strcmp(argv[4], "small");

    /* Rows that are done outlive a time limit. */
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (argc > 2)
        kit = argv[2];
    if (!strcmp(command, "speed") && argc == 4 + is_small)
        return compare_speed(atof(argv[3]), is_small);
    if (!strcmp(command, "counts") && argc == 3)
        return compare_counts();
    if (!strcmp(command, "gpu") && argc == 2)
        return describe_gpu(), 0;
    if (!strcmp(command, "hold") && argc == 2)
        for (start_driver();;)
            pause();
    if (!strcmp(command, "rank") && argc == 6) {
        serve(atoi(argv[2]), atoi(argv[3]), atoi(argv[4]), argv[5]);
        /* Closing is not measured, and would need the other rank. */
        _exit(0);
    }
    fputs(usage, stderr);
    return 2;
}
