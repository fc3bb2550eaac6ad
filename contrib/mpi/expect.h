/* What the MPI and the OpenSHMEM checks share. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int rank, size;

#define EXPECT(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))

static void fail(int line, const char *what)
{
    fprintf(stderr, "rank %d, line %d: failed: %s\n", rank, line, what);
    _exit(1);
}

/* Fails unless every mapped library with one of UCX's names lies beside a libucp that is rucx's. */
static void expect_only_rucx(void)
{
    char line[4200], ours[4200] = "", *path, *name;
    FILE *maps = fopen("/proc/self/maps", "r");

    EXPECT(maps);
    while (fgets(line, sizeof line, maps)) {
        if (!(path = strchr(line, '/')) || strncmp(name = strrchr(path, '/'), "/libuc", 6) ||
            !strchr("ptsm", name[6]) || !strchr("._", name[7]))
            continue;
        *name = 0;
        if (!*ours)
            strcpy(ours, path);
        if (strcmp(ours, path))
            fail(__LINE__, "libraries with UCX's names are mapped from two places");
    }
    fclose(maps);
    EXPECT(*ours && access(strcat(ours, "/../bin/rucx"), X_OK) == 0);
}
