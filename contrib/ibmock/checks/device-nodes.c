/* Preloaded into UCX, which skips a device unless its node in /dev/infiniband is a writable character device. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *redirect(const char *path)
{
    static const char nodes[] = "/dev/infiniband/uverbs";
    return strncmp(path, nodes, sizeof(nodes) - 1) == 0 ? "/dev/null" : path;
}

int stat(const char *path, struct stat *out)
{
    return fstatat(AT_FDCWD, redirect(path), out, 0);
}

/* What programs built against glibc before 2.33 call. */
int __xstat(int version, const char *path, struct stat *out)
{
    (void)version;
    return stat(path, out);
}

int access(const char *path, int mode)
{
    return faccessat(AT_FDCWD, redirect(path), mode, 0);
}
