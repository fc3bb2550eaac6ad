/* The loader's entry points, and the answer to each request for one of UCX's libraries.
 *
 * Defining la_pltenter or la_pltexit would slow every call between libraries. */
#include "audit.h"

#include <linux/limits.h>

#define EXPORTED __attribute__((visibility("default")))
/* Where this library lies, under the directory that holds rucx's four. */
#define OWN_NAME "rucx/audit.so"

/* The last letters of libucp, libuct, libucs and libucm, and the paths of ours. */
static const char letters[] = "ptsm";
static char libraries[PATH_MAX], paths[4][PATH_MAX];
static char **arguments, **environment;
static bool has_started;

__attribute__((constructor)) static void start(int count, char **argv, char **envp)
{
    const char *list = entry(envp, "LD_AUDIT="), *end = list ? after_last(list, "/" OWN_NAME) : NULL, *begin = end;

    (void)count;
    arguments = argv;
    environment = envp;
    if (!end)
        return;
    list = after(list, "LD_AUDIT=");
    while (begin > list && begin[-1] != ':')
        begin--;
    if (end - begin >= PATH_MAX)
        return;
    for (char *to = libraries; begin < end - length(OWN_NAME);)
        *to++ = *begin++;
    for (size_t i = 0; i < COUNT(paths); i++)
        append(append(paths[i], libraries), "libuc?.so.0")[-6] = letters[i];
    preload_for_valgrind(libraries, argv, envp);
    prepare_spawns(envp);
}

/* libucs_signal installs UCX's handlers of crashes. It counts as a part of libucs. */
static const char *without_part(const char *name)
{
    return after(name, "_signal") ?: name;
}

/* Skips what a Python wheel adds to the name of a library that it carries: -1a2b3c4d. */
static const char *without_hash(const char *name)
{
    if (*name != '-')
        return name;
    for (int i = 1; i <= 8; i++)
        if ((name[i] < '0' || name[i] > '9') && (name[i] < 'a' || name[i] > 'f'))
            return name;
    return without_hash(name + 9);
}

EXPORTED unsigned la_version(unsigned version)
{
    return version < LAV_CURRENT ? version : LAV_CURRENT;
}

/* The loader asks first with the name as it was given, before it looks at any RPATH. */
EXPORTED char *la_objsearch(const char *name, uintptr_t *cookie, unsigned stage)
{
    const char *rest = after(after_last(name, "/") ?: name, "libuc");

    (void)cookie;
    for (size_t i = 0; rest && stage == LA_SER_ORIG && i < COUNT(paths); i++) {
        const char *version = *rest == letters[i] ? after(without_hash(without_part(rest + 1)), ".so") : NULL;
        if (version && (!*version || *version == '.') && *paths[i])
            return paths[i];
    }
    return (char *)name;
}

EXPORTED unsigned la_objopen(struct link_map *object, Lmid_t space, uintptr_t *cookie)
{
    (void)space;
    *cookie = (uintptr_t)object;
    if (!has_started)
        reserve_static_tls(object, arguments, environment);
    wrap_spawns(object);
    return 0;
}

EXPORTED unsigned la_objclose(uintptr_t *cookie)
{
    forget_spawns((const struct link_map *)*cookie);
    return 0;
}

/* The first time that all is consistent, the program's libraries are in and none of them has run. */
EXPORTED void la_activity(uintptr_t *cookie, unsigned activity)
{
    (void)cookie;
    has_started |= activity == LA_ACT_CONSISTENT;
}
