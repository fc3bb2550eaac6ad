/* UCT's queries, as Mercury, MPICH and Open MPI make them. */
#include "harness.h"

#include <dirent.h>
#include <uct/api/uct.h>

/* The component of that name, which outlasts the list. */
static uct_component_h component_of(const char *name)
{
    uct_component_h *all, found = NULL;
    unsigned count;

    OK(uct_query_components(&all, &count));
    for (unsigned i = 0; i < count; i++) {
        uct_component_attr_t attr = {UCT_COMPONENT_ATTR_FIELD_NAME | UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT};
        uct_md_resource_desc_t domain;

        OK(uct_component_query(all[i], &attr));
        EQUAL(attr.md_resource_count, 1);
        attr.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
        attr.md_resources = &domain;
        OK(uct_component_query(all[i], &attr));
        CHECK(!strcmp(domain.md_name, attr.name));
        if (!strcmp(attr.name, name))
            found = all[i];
    }
    uct_release_component_list(all);
    CHECK(found);
    return found;
}

static uct_md_h open_domain(const char *name)
{
    uct_component_h component = component_of(name);
    uct_md_config_t *config;
    uct_md_h md;

    OK(uct_md_config_read(component, NULL, NULL, &config));
    OK(uct_md_open(component, name, config, &md));
    uct_config_release(config);
    return md;
}

/* The type of a device, or UCT_DEVICE_TYPE_LAST if the transport does not list it. */
static uct_device_type_t type_of(const char *transport, const char *device)
{
    uct_device_type_t type = UCT_DEVICE_TYPE_LAST;
    uct_md_h md = open_domain(transport);
    uct_tl_resource_desc_t *all;
    unsigned count;

    OK(uct_md_query_tl_resources(md, &all, &count));
    for (unsigned i = 0; i < count; i++) {
        CHECK(!strcmp(all[i].tl_name, transport));
        if (!strcmp(all[i].dev_name, device))
            type = all[i].dev_type;
    }
    uct_release_tl_resource_list(all);
    uct_md_close(md);
    return type;
}

/* Opens an interface, and hands it and its worker to `use`. */
static ucs_status_t with_iface(const char *transport, const char *device, void (*use)(uct_worker_h, uct_iface_h))
{
    uct_iface_params_t params = {UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
                                 .open_mode = UCT_IFACE_OPEN_MODE_DEVICE, .mode.device = {transport, device}};
    uct_md_h md = open_domain(transport);
    ucs_async_context_t *async;
    uct_iface_config_t *config;
    uct_worker_h worker;
    uct_iface_h iface;
    ucs_status_t status;

    OK(ucs_async_context_create(UCS_ASYNC_MODE_THREAD, &async));
    OK(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &worker));
    OK(uct_md_iface_config_read(md, transport, NULL, NULL, &config));
    status = uct_iface_open(md, worker, &params, config, &iface);
    uct_config_release(config);
    if (status == UCS_OK) {
        use(worker, iface);
        uct_iface_close(iface);
    }
    uct_worker_destroy(worker);
    ucs_async_context_destroy(async);
    uct_md_close(md);
    return status;
}

static uct_iface_attr_t told;

static void query(uct_worker_h worker, uct_iface_h iface)
{
    CHECK(worker);
    memset(&told, 0xff, sizeof told);
    OK(uct_iface_query(iface, &told));
}

static int open_descriptors(void)
{
    DIR *all = opendir("/proc/self/fd");
    int count = 0;

    while (readdir(all))
        count++;
    closedir(all);
    return count;
}

CASE(uct_lists_the_devices_that_a_context_uses)
{
    char printed[4000] = "", transport[16], device[32];
    FILE *stream = fmemopen(printed, sizeof printed, "w");
    int count = 0;

    open_side(&a, NULL);
    ucp_context_print_info(a.context, stream);
    fclose(stream);
    for (char *at = printed; (at = strstr(at, "flags -- ")); at++, count++) {
        EQUAL(sscanf(at, "flags -- %15[^/]/%31s", transport, device), 2);
        CHECK(type_of(transport, device) != UCT_DEVICE_TYPE_LAST);
    }
    CHECK(count > 0);
}

CASE(uct_lists_devices_whatever_ucp_is_told_to_use)
{
    setenv("UCX_TLS", "self", 1);
    setenv("UCX_NET_DEVICES", "^lo", 1);
    EQUAL(type_of("self", "memory"), UCT_DEVICE_TYPE_SELF);
    EQUAL(type_of("posix", "memory"), UCT_DEVICE_TYPE_SHM);
    EQUAL(type_of("tcp", "lo"), UCT_DEVICE_TYPE_NET);
    EQUAL(type_of("rc_verbs", "lo"), UCT_DEVICE_TYPE_LAST);
    CHECK(!strcmp(uct_device_type_names[UCT_DEVICE_TYPE_NET], "network"));
}

CASE(uct_tells_limits_and_costs_but_promises_no_operation)
{
    int before = open_descriptors();
    uct_iface_attr_t tcp;

    OK(with_iface("tcp", "lo", query));
    EQUAL(open_descriptors(), before);
    tcp = told;
    OK(with_iface("posix", "memory", query));
    CHECK(0 < told.latency.c && told.latency.c < tcp.latency.c && tcp.latency.c < 1e-3);
    CHECK(told.bandwidth.dedicated > 1e8 && tcp.bandwidth.shared > 1e8);
    CHECK(told.cap.am.max_bcopy >= 512 && tcp.cap.am.max_bcopy >= 512);
    EQUAL(told.cap.flags, 0);
    EQUAL(tcp.cap.flags, UCT_IFACE_FLAG_INTER_NODE);
    EQUAL(told.cap.atomic64.fop_flags | told.cap.tag.recv.max_outstanding, 0);
}

CASE(uct_registers_memory_where_it_says_so)
{
    const char *names[] = {"self", "posix", "cma", "tcp", "rc_verbs"};
    char *bytes = pattern(4096, 1);
    int count = 0;

    for (size_t i = 0; i < ucs_static_array_size(names); i++) {
        uct_md_h md = open_domain(names[i]);
        unsigned flags = UCT_MD_MEM_ACCESS_ALL | UCT_MD_MEM_FLAG_HIDE_ERRORS;
        uct_md_attr_t attr;
        uct_mem_h memh;

        OK(uct_md_query(md, &attr));
        CHECK(!strcmp(attr.component_name, names[i]));
        if (attr.cap.flags & UCT_MD_FLAG_REG) {
            EQUAL(attr.cap.reg_mem_types, UCS_BIT(UCS_MEMORY_TYPE_HOST));
            CHECK(!ucs_cpu_set_is_empty(&attr.local_cpus));
            EQUAL(uct_md_mem_reg(md, bytes, 0, flags, &memh), UCS_ERR_INVALID_PARAM);
            OK(uct_md_mem_reg(md, bytes, 4096, flags, &memh));
            OK(uct_md_mem_dereg(md, memh));
            count++;
        } else {
            EQUAL(uct_md_mem_reg(md, bytes, 4096, flags, &memh), UCS_ERR_UNSUPPORTED);
        }
        uct_md_close(md);
    }
    CHECK(count > 0);
}

CASE(uct_names_what_it_cannot_find)
{
    uct_md_config_t *config;
    uct_md_h md;

    capture_log();
    open_side(&a, NULL);
    EQUAL(uct_md_open(component_of("tcp"), "mlx5_0", NULL, &md), UCS_ERR_NO_DEVICE);
    CHECK(has_logged("has nothing called \"mlx5_0\""));
    EQUAL(with_iface("tcp", "absent0", query), UCS_ERR_NO_DEVICE);
    CHECK(has_logged("absent0"));
    EQUAL(uct_md_config_read(NULL, NULL, NULL, &config), UCS_ERR_INVALID_PARAM);
    setenv("MPI_UCX_RNDV_THRESH", "large", 1);
    EQUAL(uct_md_config_read(component_of("tcp"), "MPI", NULL, &config), UCS_ERR_INVALID_PARAM);
}

/* What the inline functions of UCX's header do with the two objects. */
static void call_as_ucx_does(uct_worker_h worker, uct_iface_h iface)
{
    enum { FLUSH = 38, PROGRESS = 42 };
    extern ucs_status_t uct_ep_create(const void *params, void *ep_p);
    void **table = (void **)iface;

    CHECK(*(void **)worker == NULL);
    EQUAL(((unsigned (*)(uct_iface_h))table[PROGRESS])(iface), 0);
    EQUAL(((ucs_status_t (*)(uct_iface_h, unsigned, void *))table[FLUSH])(iface, 0, NULL), UCS_ERR_UNSUPPORTED);
    EQUAL(uct_ep_create(NULL, NULL), UCS_ERR_UNSUPPORTED);
}

CASE(uct_refuses_its_data_path_and_lives)
{
    capture_log();
    open_side(&a, NULL);
    OK(with_iface("self", "memory", call_as_ucx_does));
    CHECK(has_logged("uct_ep_create: rucx does not support UCT's data path"));
}
