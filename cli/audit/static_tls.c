/* Room for the static thread-local storage of the libraries that a program starts with.
 *
 * The loader usually sizes that storage to fit them. Under any audit library it does so before it
 * has seen them, and they get only the small reserve that is meant for dlopen. A program with
 * jemalloc or ThreadSanitizer then cannot start. A large reserve for everybody would come out of
 * every thread's stack. So a program that needs more is executed afresh with just that much more,
 * before any of its code has run. */
#include "audit.h"

#include <fcntl.h>
#include <linux/limits.h>

#define TUNABLES "GLIBC_TUNABLES="
#define RESERVE "glibc.rtld.optional_static_tls="

enum {
    USUAL_RESERVE = 512,
    /* What the loader adds for an audit library, and we leave unused. */
    OUR_SHARE = 288,
    /* So that a few small libraries further on need no further start. */
    MARGIN = 512,
};

static size_t reserve_in(const char *tunables)
{
    const char *digits = after_last(tunables, RESERVE);
    size_t base = 10, value = 0;

    if (!digits)
        return USUAL_RESERVE;
    if (after(digits, "0x"))
        base = 16, digits += 2;
    for (; *digits && *digits != ':'; digits++)
        value = value * base + (*digits <= '9' ? *digits - '0' : (*digits | 0x20) - 'a' + 10);
    return value;
}

static char *append_number(char *to, size_t number)
{
    if (number >= 10)
        to = append_number(to, number / 10);
    return append(to, (char[]){'0' + number % 10, 0});
}

/* Whether executing /proc/self/exe gives this same process again. */
static bool can_restart(char **environment)
{
    const ElfW(auxv_t) *item = (const void *)(environment + entries(environment) + 1);

    /* It would leave valgrind behind. */
    if (after_last(entry(environment, "LD_PRELOAD=") ?: "", "/vgpreload_"))
        return false;
    /* Without a base, the executable is the loader itself, as under ldd. */
    for (; item->a_type != AT_NULL; item++)
        if (item->a_type == AT_BASE)
            return item->a_un.a_val != 0;
    return false;
}

/* Returns only if that fails, and the loader then reports what does not fit. */
static void restart(char **arguments, char **environment, const char *tunables, size_t reserve)
{
    char program[PATH_MAX], setting[length(tunables) + sizeof(TUNABLES ":" RESERVE) + 20], *end;
    char *changed[entries(environment) + 2], **to = changed;
    long size = kernel(SYS_readlinkat, AT_FDCWD, (long)"/proc/self/exe", (long)program, sizeof program - 1);

    if (size < 0)
        return;
    program[size] = 0;
    end = *tunables ? append(append(setting, tunables), ":") : append(setting, TUNABLES);
    append_number(append(end, RESERVE), reserve);
    for (; *environment; environment++)
        if (!after(*environment, TUNABLES))
            *to++ = *environment;
    to[0] = setting;
    to[1] = NULL;
    kernel(SYS_execve, (long)program, (long)arguments, (long)changed, 0);
}

void reserve_static_tls(const struct link_map *object, char **arguments, char **environment)
{
    static size_t needed;
    const char *tunables;
    ElfW(Phdr) storage;

    /* The executable has no name here, and has its room already. */
    if (!*object->l_name || !(dynamic(object, DT_FLAGS) & DF_STATIC_TLS) || !segment(object, PT_TLS, NULL, &storage))
        return;
    needed += storage.p_memsz + storage.p_align;
    tunables = entry(environment, TUNABLES) ?: "";
    if (needed > OUR_SHARE && USUAL_RESERVE + needed - OUR_SHARE > reserve_in(tunables) && can_restart(environment))
        restart(arguments, environment, tunables, USUAL_RESERVE + needed + MARGIN);
}
