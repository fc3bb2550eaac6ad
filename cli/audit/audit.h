/* The library that `rucx run` names in LD_AUDIT, so that the loader consults it in every program.
 *
 * It is C and uses no C library. The loader would give it a second copy of that, which every
 * process would pay for and which valgrind and the sanitizers do not expect. */
#define _GNU_SOURCE
#include <link.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/syscall.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* bare.c */

/* The result, or minus an errno. */
long kernel(long call, long first, long second, long third, long fourth);
/* What follows `start` in `text`, or NULL if it does not start so. */
const char *after(const char *text, const char *start);
/* What follows the last `part` in `text`, or NULL if there is none. */
const char *after_last(const char *text, const char *part);
size_t length(const char *text);
/* Copies `text` with its terminator, and returns where that lies. */
char *append(char *to, const char *text);
/* The number of pointers before the first NULL. */
size_t entries(char *const *list);
/* Writes `ours`, `theirs` and a NULL, and returns what follows. */
char **join(char **to, char *const *ours, char *const *theirs);
/* The entry NAME=VALUE of `list` that starts with `start`. */
char *entry(char *const *list, const char *start);
/* The value of a tag in the dynamic section of `object`, or 0. */
ElfW(Addr) dynamic(const struct link_map *object, ElfW(Sxword) tag);
/* Finds the first segment of this type that holds `address`, or with NULL any of that type. */
bool segment(const struct link_map *object, ElfW(Word) type, const void *address, ElfW(Phdr) *found);

/* static_tls.c */

/* Called for each library that the program starts with. It may execute the program afresh. */
void reserve_static_tls(const struct link_map *object, char **arguments, char **environment);

/* valgrind.c */

/* Returns unless this is valgrind's launcher. `libraries` is the directory of ours, with its slash. */
void preload_for_valgrind(const char *libraries, char **arguments, char **environment);

/* spawn.c */

void prepare_spawns(char **environment);
/* Called before anything can have been bound to `object`. */
void wrap_spawns(const struct link_map *object);
void forget_spawns(const struct link_map *object);
