/* An audit library (see rtld-audit(7)). It appends to the file $WITNESS a line for each library
 * that the program loads, and for each queue pair that it asks for. Unlike a preloaded library,
 * it also sees functions found with dlsym. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct ibv_qp *(*create_qp)(struct ibv_pd *, struct ibv_qp_init_attr *);

static void note(const char *kind, const char *name)
{
    int fd = open(getenv("WITNESS"), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (fd < 0 || dprintf(fd, "%s %s\n", kind, name) < 0)
        abort();
    close(fd);
}

static struct ibv_qp *noting_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    note("qp", attr->qp_type == IBV_QPT_RC ? "RC" : attr->qp_type == IBV_QPT_UD ? "UD" : "other");
    return create_qp(pd, attr);
}

unsigned la_version(unsigned version)
{
    return version < LAV_CURRENT ? version : LAV_CURRENT;
}

unsigned la_objopen(struct link_map *map, Lmid_t space, uintptr_t *cookie)
{
    note("library", map->l_name);
    return LA_FLG_BINDTO | LA_FLG_BINDFROM;
}

uintptr_t la_symbind64(Elf64_Sym *symbol, unsigned index, uintptr_t *from, uintptr_t *to,
                       unsigned *flags, const char *name)
{
    if (strcmp(name, "ibv_create_qp") != 0)
        return symbol->st_value;
    create_qp = (void *)symbol->st_value;
    return (uintptr_t)noting_create_qp;
}
