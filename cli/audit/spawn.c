/* rucx for the ranks that a rank spawns, when their launcher knows nothing of it.
 *
 * A spawned rank gets the launcher's environment and not its parent's, so the request itself must
 * bring rucx in. Open MPI's goes through PMIx, and can carry variables. MPICH's cannot, so there the
 * command becomes `rucx run COMMAND`.
 *
 * The loader tells an audit library of no binding made with -fno-plt. So the wrappers are entered
 * in the symbol table of the library that they wrap, in this process's memory. */
#include "audit.h"

#include <sys/mman.h>

/* An MPI handle. One that is an int travels in the same register. */
typedef uintptr_t handle;

/* The standard's pmix_app_t. */
struct application {
    char *command, **arguments, **environment, *directory;
    int count;
    void *info;
    size_t info_count;
};

/* Entries of the environment. `rucx run` sets the second for a rank, to its own path. */
static char *audit_entry, *agent_entry;
static const struct link_map *pmix, *mpi;
static int (*pmix_spawn)(const void *, size_t, const struct application *, size_t, char *);
static int (*comm_rank)(handle, int *);
static int (*comm_spawn)(const char *, char **, int, handle, int, handle, void *, int *);
static int (*comm_spawn_multiple)(int, char **, char ***, const int *, const void *, int, handle, void *, int *);

#define AGENT "RUCX_SPAWN_AGENT="

void prepare_spawns(char **environment)
{
    audit_entry = entry(environment, "LD_AUDIT=");
    agent_entry = entry(environment, AGENT);
}

static int spawn_with_variables(const void *info, size_t info_count, const struct application *given, size_t count, char *space)
{
    size_t words = 0;

    if (!given || !count)
        return pmix_spawn(info, info_count, given, count, space);
    for (size_t i = 0; i < count; i++)
        words += entries(given[i].environment) + 3;

    struct application changed[count];
    char *room[words], **next = room;

    for (size_t i = 0; i < count; i++) {
        changed[i] = given[i];
        changed[i].environment = next;
        next = join(next, (char *[]){audit_entry, agent_entry, NULL}, given[i].environment);
    }
    return pmix_spawn(info, info_count, changed, count, space);
}

/* At any other rank the commands and their arguments may be garbage. */
static bool is_root(int root, handle comm)
{
    int rank;

    return comm_rank(comm, &rank) == 0 && rank == root;
}

static int spawn_by_agent(const char *command, char **given, int count, handle info, int root, handle comm, void *others, int *errors)
{
    if (!command || !is_root(root, comm))
        return comm_spawn(command, given, count, info, root, comm, others, errors);

    char *arguments[entries(given) + 4];

    join(arguments, (char *[]){"run", "--", (char *)command, NULL}, given);
    return comm_spawn(after(agent_entry, AGENT), arguments, count, info, root, comm, others, errors);
}

static int spawn_multiple_by_agent(int count, char **commands, char ***given, const int *counts, const void *infos, int root,
                                   handle comm, void *others, int *errors)
{
    size_t words = 0;

    if (count <= 0 || !commands || !is_root(root, comm))
        return comm_spawn_multiple(count, commands, given, counts, infos, root, comm, others, errors);
    for (int i = 0; i < count; i++)
        words += entries(given ? given[i] : NULL) + 4;

    char *agents[count], **arguments[count], *room[words], **next = room;

    for (int i = 0; i < count; i++) {
        agents[i] = commands[i] ? (char *)after(agent_entry, AGENT) : NULL;
        arguments[i] = next;
        next = join(next, (char *[]){"run", "--", commands[i], NULL}, given ? given[i] : NULL);
    }
    return comm_spawn_multiple(count, agents, arguments, counts, infos, root, comm, others, errors);
}

/* The loader has added the base to such an address, unless the dynamic section is read-only. */
static void *table(const struct link_map *object, ElfW(Sxword) tag)
{
    ElfW(Addr) address = dynamic(object, tag);

    return (void *)(address && address < object->l_addr ? address + object->l_addr : address);
}

/* The symbol that `object` defines under this name, by its GNU hash table. */
static ElfW(Sym) *definition(const struct link_map *object, const char *name)
{
    const struct { uint32_t buckets, first_symbol, filter_words, shift; ElfW(Addr) filter[]; } *hashes = table(object, DT_GNU_HASH);
    ElfW(Sym) *symbols = table(object, DT_SYMTAB);
    const char *names = table(object, DT_STRTAB);
    uint32_t hash = 5381;

    if (!hashes || !hashes->buckets)
        return NULL;
    for (const char *letter = name; *letter; letter++)
        hash = hash * 33 + *letter;

    const uint32_t *buckets = (const void *)&hashes->filter[hashes->filter_words], *chain = buckets + hashes->buckets;

    for (uint32_t i = buckets[hash % hashes->buckets]; i; i++) {
        const char *rest = after(names + symbols[i].st_name, name);
        if (rest && !*rest && symbols[i].st_shndx != SHN_UNDEF)
            return &symbols[i];
        if (chain[i - hashes->first_symbol] & 1)
            break;
    }
    return NULL;
}

static void *function(const struct link_map *object, const char *name)
{
    const ElfW(Sym) *symbol = definition(object, name);

    return symbol ? (void *)(object->l_addr + symbol->st_value) : NULL;
}

static void replace(const struct link_map *object, const char *name, void *wrapper)
{
    ElfW(Sym) *symbol = definition(object, name);
    ElfW(Phdr) load;

    if (!symbol || !segment(object, PT_LOAD, symbol, &load))
        return;

    long rights = PROT_READ | (load.p_flags & PF_W ? PROT_WRITE : 0) | (load.p_flags & PF_X ? PROT_EXEC : 0);

    /* Only the start of a page is accepted, whatever size pages have here. */
    for (long size = 4096; size <= 65536; size *= 4) {
        long page = (long)&symbol->st_value & -size;
        if (kernel(SYS_mprotect, page, size, PROT_READ | PROT_WRITE, 0) == 0) {
            symbol->st_value = (ElfW(Addr))wrapper - object->l_addr;
            kernel(SYS_mprotect, page, size, rights, 0);
            return;
        }
    }
}

void wrap_spawns(const struct link_map *object)
{
    /* The second is the name in the copy of PMIx that Open MPI 4 can be built with. */
    static const char *const pmix_names[] = {"PMIx_Spawn", "OPAL_MCA_PMIX3X_PMIx_Spawn"};

    if (!agent_entry)
        return;
    for (size_t i = 0; i < COUNT(pmix_names) && !pmix; i++)
        if ((pmix_spawn = function(object, pmix_names[i]))) {
            pmix = object;
            replace(object, pmix_names[i], spawn_with_variables);
        }
    if (!mpi && (comm_spawn = function(object, "PMPI_Comm_spawn")) && !definition(object, "ompi_mpi_comm_world") &&
        (comm_spawn_multiple = function(object, "PMPI_Comm_spawn_multiple")) && (comm_rank = function(object, "PMPI_Comm_rank"))) {
        mpi = object;
        replace(object, "MPI_Comm_spawn", spawn_by_agent);
        replace(object, "PMPI_Comm_spawn", spawn_by_agent);
        replace(object, "MPI_Comm_spawn_multiple", spawn_multiple_by_agent);
        replace(object, "PMPI_Comm_spawn_multiple", spawn_multiple_by_agent);
    }
}

void forget_spawns(const struct link_map *object)
{
    if (object == pmix)
        pmix = NULL;
    if (object == mpi)
        mpi = NULL;
}
