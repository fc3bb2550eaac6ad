/* Prints what libucs' pools, classes, page tables and strings do. Built on UCX's headers, it must
 * print the same on UCX and on rucx. */
#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

#include <ucs/datastruct/mpool.h>
#include <ucs/datastruct/pgtable.h>
#include <ucs/debug/log_def.h>
#include <ucs/memory/memory_type.h>
#include <ucs/sys/sock.h>
#include <ucs/sys/string.h>
#include <ucs/type/class.h>
#include <ucs/type/spinlock.h>

static unsigned long seed = 1;
static int chunks_left, chunks, made, destroyed;

static unsigned long pick(unsigned long count)
{
    seed = seed * 6364136223846793005 + 1442695040888963407;
    return (seed >> 33) % count;
}

/* Each chunk starts 8 bytes past a page, so that both libraries must pad it alike. */
static ucs_status_t allocate(ucs_mpool_t *pool, size_t *size, void **chunk)
{
    if (chunks_left-- <= 0 || posix_memalign(chunk, 4096, *size + 8))
        return UCS_ERR_NO_MEMORY;
    printf(" chunk of %zu for %s", *size, pool->data->name);
    *chunk = (char *)*chunk + 8;
    chunks++;
    return UCS_OK;
}

static void release(ucs_mpool_t *pool, void *chunk)
{
    free((char *)chunk - 8);
    chunks--;
}

static void init_object(ucs_mpool_t *pool, void *object, void *chunk)
{
    int number = made++;
    memcpy(object, &number, sizeof number);
}

static void destroy_object(ucs_mpool_t *pool, void *object)
{
    destroyed++;
}

static const ucs_mpool_ops_t ops = {allocate, release, init_object, destroy_object};

/* Gets and puts at random. An object keeps the number that it was made with. */
static void use_pool(const ucs_mpool_params_t *params)
{
    char *held[100];
    int count = 0, number;
    ucs_mpool_t pool;
    ucs_status_t status = ucs_mpool_init(params, &pool);

    printf("pool %d:", status);
    chunks_left = 1 + pick(9), made = destroyed = 0;
    for (int step = 0; status == UCS_OK && step < 100; step++) {
        if (count && pick(3) == 0) {
            int chosen = pick(count);
            ucs_mpool_put(held[chosen]);
            held[chosen] = held[--count];
        } else if ((held[count] = ucs_mpool_get(&pool))) {
            memcpy(&number, held[count], sizeof number);
            memset(held[count] + sizeof number, 0xff, params->elem_size - sizeof number);
            printf(" %d@%lx", number, (uintptr_t)held[count++] % 4096);
        } else {
            printf(" none");
        }
    }
    if (status == UCS_OK) {
        memset(pool.data + 1, 1, params->priv_size);
        printf(" ops %d, quota %u", pool.data->ops == &ops, pool.data->quota);
        ucs_mpool_cleanup(&pool, 0);
    }
    printf(" made %d, destroyed %d, chunks %d\n", made, destroyed, chunks);
}

static void pools(void)
{
    const ucs_mpool_ops_t plain = {ucs_mpool_hugetlb_malloc, ucs_mpool_hugetlb_free};
    ucs_mpool_params_t params;
    ucs_mpool_t pool;
    char *object;

    memset(&params, 0xff, sizeof params);
    ucs_mpool_params_reset(&params);
    printf("defaults %zu %zu %zu %zu %d %u %zu %u %g %p <%s>\n", params.priv_size, params.elem_size, params.align_offset,
           params.alignment, params.malloc_safe, params.elems_per_chunk, params.max_chunk_size, params.max_elems,
           params.grow_factor, (void *)params.ops, params.name);
    params.elem_size = 100000, params.elems_per_chunk = 8, params.ops = &plain;
    printf("plain pool %d", ucs_mpool_init(&params, &pool));
    object = memset(ucs_mpool_get(&pool), 1, params.elem_size);
    ucs_mpool_put(object);
    printf(" %lu %d\n", (uintptr_t)object % params.alignment, ucs_mpool_get(&pool) == object);
    ucs_mpool_cleanup(&pool, 1);

    /* About a third of these are refused. */
    for (int i = 0; i < 300; i++) {
        params.priv_size = pick(40);
        params.elem_size = pick(30) ? 4 + pick(300) : 0;
        params.align_offset = pick(2) * pick(24);
        params.alignment = pick(30) ? 1 << pick(9) : pick(4);
        params.elems_per_chunk = pick(20);
        params.max_elems = pick(2) ? UINT_MAX : pick(60);
        params.max_chunk_size = pick(2) ? SIZE_MAX : pick(4000);
        params.grow_factor = pick(30) ? 1 + pick(4) * 0.5 : 0.5;
        params.ops = pick(30) ? &ops : NULL;
        params.name = "test";
        use_pool(&params);
    }
}

typedef struct { int unused; } root_t;
typedef struct { root_t super; } middle_t;
typedef struct { middle_t super; char room[1000]; } leaf_t;

UCS_CLASS_INIT_FUNC(root_t, int failing) { return failing == 1 ? UCS_ERR_BUSY : UCS_OK; }
UCS_CLASS_CLEANUP_FUNC(root_t) { printf(" ~root"); }
UCS_CLASS_DEFINE(root_t, void)

UCS_CLASS_INIT_FUNC(middle_t, int failing)
{
    UCS_CLASS_CALL_SUPER_INIT(root_t, failing);
    return failing == 2 ? UCS_ERR_BUSY : UCS_OK;
}
UCS_CLASS_CLEANUP_FUNC(middle_t) { printf(" ~middle"); }
UCS_CLASS_DEFINE(middle_t, root_t)

UCS_CLASS_INIT_FUNC(leaf_t, int failing)
{
    UCS_CLASS_CALL_SUPER_INIT(middle_t, failing);
    memset(self->room, 0, sizeof self->room);
    return failing == 3 ? UCS_ERR_BUSY : UCS_OK;
}
UCS_CLASS_CLEANUP_FUNC(leaf_t) { printf(" ~leaf"); }
UCS_CLASS_DEFINE(leaf_t, middle_t)
UCS_CLASS_DEFINE_NEW_FUNC(leaf_t, leaf_t, int)

static void classes(void)
{
    for (int failing = 0; failing < 4; failing++) {
        leaf_t *leaf;

        printf("class %s %zu, failing %d:", void_class.name, void_class.size, failing);
        printf(" %d", leaf_t_new(failing, &leaf));
        if (leaf)
            UCS_CLASS_DELETE(leaf_t, leaf);
        putchar('\n');
    }
}

static ucs_pgt_region_t regions[60];

static ucs_pgt_dir_t *new_directory(const ucs_pgtable_t *table) { return malloc(sizeof(ucs_pgt_dir_t)); }
static void free_directory(const ucs_pgtable_t *table, ucs_pgt_dir_t *directory) { free(directory); }

static void visit(const ucs_pgtable_t *table, ucs_pgt_region_t *region, void *first)
{
    printf(" %ld", region - (ucs_pgt_region_t *)first);
}

static void page_tables(void)
{
    const unsigned long base = 0x7f0000000000;
    char is_in[60] = {0};
    ucs_pgtable_t table;

    for (int i = 0; i < 60; i++) {
        regions[i].start = base + 16 * pick(1000) + (i == 0);
        regions[i].end = regions[i].start + 16 * pick(40);
    }
    printf("page table %d\n", ucs_pgtable_init(&table, new_directory, free_directory));
    for (int step = 0; step < 1000; step++) {
        unsigned long chosen = pick(60), address = base + pick(17000);
        ucs_pgt_region_t *found = ucs_pgtable_lookup(&table, address);
        int removes = is_in[chosen] || pick(9) == 0;
        ucs_status_t status = (removes ? ucs_pgtable_remove : ucs_pgtable_insert)(&table, &regions[chosen]);

        is_in[chosen] ^= status == UCS_OK;
        printf("at %lx %ld, %s %lu: %d, %u left, near:", address, found ? found - regions : -1,
               removes ? "remove" : "insert", chosen, status, ucs_pgtable_num_regions(&table));
        address &= ~15ul;
        ucs_pgtable_search_range(&table, address, address + 16 * pick(100) + 15, visit, regions);
        putchar('\n');
    }
    ucs_pgtable_purge(&table, visit, regions);
    printf(" purged, %u left\n", ucs_pgtable_num_regions(&table));
    ucs_pgtable_cleanup(&table);
}

static void strings(void)
{
    const size_t sizes[] = {0, 1, 1023, 1024, 1025, 3 << 20, 5ul << 30, 1ul << 40, UCS_MEMUNITS_AUTO, UCS_MEMUNITS_INF};
    struct sockaddr_in v4 = {AF_INET, htons(80), {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_in6 v6 = {AF_INET6, htons(443), 0, IN6ADDR_LOOPBACK_INIT, 26};
    const void *addresses[] = {&v4, &v6, &(struct sockaddr){AF_UNIX}, NULL};
    char text[64];

    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        printf("size %s", ucs_memunits_to_str(sizes[i], text, sizeof text));
        printf(" %s", ucs_memunits_to_str(sizes[i], text, 3));
        printf(" %s\n", ucs_memunits_range_str(1024, sizes[i], text, sizeof text));
    }
    for (size_t room = 0; room < 6; room++)
        printf("copy <%s>\n", ucs_strncpy_safe(strcpy(text, "-------"), "abc", room));
    for (size_t i = 0; i < 4; i++)
        printf("address %s\n", ucs_sockaddr_str(addresses[i], text, sizeof text));
    for (int i = 0; i <= UCS_LOG_LEVEL_PRINT; i++)
        printf("level %s\n", ucs_log_level_names[i] ?: "NULL");
    for (int i = 0; i <= UCS_MEMORY_TYPE_LAST; i++)
        printf("memory %s %d\n", ucs_memory_type_names[i], ucs_memory_type_descs[i] != NULL);
}

static ucs_log_func_rc_t hear(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                              const ucs_log_component_config_t *component, const char *format, va_list arguments)
{
    printf("heard %s %d", component->name, level);
    /* The libraries' own words differ. */
    if (!strcmp(file, __FILE__))
        vprintf(format, arguments);
    putchar('\n');
    return UCS_LOG_FUNC_RC_STOP;
}

static void logs(void)
{
    ucs_recursive_spinlock_t lock;

    ucs_log_push_handler(hear);
    ucs_warn(" %s %.1f", "from", 2.5);
    ucs_info(" unheard");
    printf("option %d %d\n", ucs_global_opts_set_value("LOG_LEVEL", "info"), ucs_global_opts_set_value("NONE", "1"));
    ucs_info(" now heard");
    ucs_recursive_spinlock_init(&lock, 0);
    ucs_recursive_spin_lock(&lock);
    ucs_recursive_spinlock_destroy(&lock);
    ucs_recursive_spin_unlock(&lock);
    ucs_recursive_spinlock_destroy(&lock);
    ucs_log_pop_handler();
    ucs_warn(" unheard");
}

int main(void)
{
    pools();
    classes();
    page_tables();
    strings();
    logs();
    puts("end");
    return 0;
}
