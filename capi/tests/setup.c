/* Settings, contexts, workers, addresses, and what rucx does not offer. */
#include "harness.h"

#include <dlfcn.h>
#include <sys/wait.h>

static char printed[1 << 16];
#define PRINTED(call, wanted)                                       \
    ({                                                              \
        FILE *stream = fmemopen(printed, sizeof printed, "w");      \
        call;                                                       \
        fclose(stream);                                             \
        strstr(printed, wanted);                                    \
    })

CASE(settings_come_from_prefix_then_environment_then_file)
{
    char path[] = "/tmp/rucx-settings-XXXXXX";
    int file = mkstemp(path);
    ucp_config_t *config;

    dprintf(file, "# A comment\nUCX_RNDV_THRESH=1K\nUCX_ZCOPY_THRESH=1K\nUCX_MAX_RNDV_RAILS=1\n");
    setenv("UCX_RNDV_THRESH", "2K", 1);
    setenv("UCX_ZCOPY_THRESH", "2K", 1);
    setenv("MPI_UCX_RNDV_THRESH", "3K", 1);
    OK(ucp_config_read("MPI", path, &config));
    unlink(path);
    OK(ucp_config_modify(config, "CLOSE_TIMEOUT", "3s"));
    EQUAL(ucp_config_modify(config, "CLOSE_TIMEOUT", "soon"), UCS_ERR_INVALID_PARAM);
    OK(ucp_config_modify(config, "MEMTYPE_CACHE", "n"));
    EQUAL(ucp_config_modify(config, "NO_SUCH_SETTING", "n"), UCS_ERR_INVALID_PARAM);
    CHECK(PRINTED(ucp_config_print(config, stream, "", UCS_CONFIG_PRINT_CONFIG), "UCX_RNDV_THRESH=3K\n"));
    CHECK(strstr(printed, "UCX_ZCOPY_THRESH=2K\n") && strstr(printed, "UCX_MAX_RNDV_RAILS=1\n"));
    CHECK(strstr(printed, "UCX_CLOSE_TIMEOUT=3s\n"));
    OK(ucp_config_modify(config, "SEG_SIZE", "3M"));
    EQUAL(ucp_config_modify(config, "SEG_SIZE", "large"), UCS_ERR_INVALID_PARAM);
    CHECK(PRINTED(ucp_config_print(config, stream, "", UCS_CONFIG_PRINT_CONFIG), "UCX_SEG_SIZE=3M\n"));
    ucp_config_release(config);

    setenv("UCX_RNDV_THRESH", "large", 1);
    EQUAL(ucp_config_read(NULL, NULL, &config), UCS_ERR_INVALID_PARAM);
}

/* JUCX compares the status's words. */
CASE(an_unknown_transport_is_a_missing_device)
{
    setenv("UCX_TLS", "tpc", 1);
    capture_log();
    EQUAL(ucp_init(&(ucp_params_t){UCP_PARAM_FIELD_FEATURES, UCP_FEATURE_TAG}, NULL, &a.context), UCS_ERR_NO_DEVICE);
    CHECK(has_logged("did you mean tcp?"));
}

CASE(only_flagged_fields_are_touched)
{
    /* Under valgrind, the short block also shows any read past the flagged fields. */
    uint64_t *shorter = malloc(2 * sizeof *shorter);
    ucp_worker_params_t params;
    ucp_worker_attr_t attr, before;

    shorter[0] = UCP_PARAM_FIELD_FEATURES;
    shorter[1] = UCP_FEATURE_TAG;
    OK(ucp_init((ucp_params_t *)shorter, NULL, &a.context));
    shorter[0] = 0;
    EQUAL(ucp_init((ucp_params_t *)shorter, NULL, &b.context), UCS_ERR_INVALID_PARAM);
    free(shorter);

    memset(&params, 0xa5, sizeof params);
    params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_FLAGS;
    params.thread_mode = UCS_THREAD_MODE_MULTI;
    OK(ucp_worker_create(a.context, &params, &a.worker));

    memset(&attr, 0xa5, sizeof attr);
    attr.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE;
    memcpy(&before, &attr, sizeof attr);
    before.thread_mode = UCS_THREAD_MODE_MULTI;
    OK(ucp_worker_query(a.worker, &attr));
    CHECK(!memcmp(&attr, &before, sizeof attr));
}

CASE(open_mpi_can_scan_the_resources)
{
    char transport[128], device[128];
    int found = 0;

    open_side(&a, NULL);
    CHECK(PRINTED(ucp_context_print_info(a.context, stream), "rucx"));
    for (char *line = strtok(printed, "\n"); line; line = strtok(NULL, "\n")) {
        CHECK(strlen(line) < 127);
        if (sscanf(line, "# resource %*d : md %*d dev %*d flags -- %[^/ ]/%[^/ ]", transport, device) == 2)
            found += !strcmp(transport, shares_memory() ? "posix" : "tcp");
    }
    EQUAL(found, 1);
}

CASE(addresses_can_be_read_for_a_page_and_name_their_worker)
{
    ucp_worker_address_attr_t ids[3];
    static char page[4096];

    open_pair();
    for (int i = 0; i < 3; i++) {
        ucp_worker_h worker = i < 2 ? a.worker : b.worker;
        ucp_worker_attr_t attr = {
            .field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
            .address_flags = i == 1 ? UCP_WORKER_ADDRESS_FLAG_NET_ONLY : 0,
        };
        OK(ucp_worker_query(worker, &attr));
        memcpy(page, attr.address, sizeof page);
        ucp_worker_release_address(worker, attr.address);
        ids[i].field_mask = UCP_WORKER_ADDRESS_ATTR_FIELD_UID;
        OK(ucp_worker_address_query((ucp_address_t *)page, &ids[i]));
    }
    CHECK(ids[0].worker_uid == ids[1].worker_uid && ids[0].worker_uid != ids[2].worker_uid);

    ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = memset(page, 7, sizeof page)};
    EQUAL(ucp_ep_create(a.worker, &params, &a.ep), UCS_ERR_INVALID_PARAM);
    params.field_mask = 0;
    EQUAL(ucp_ep_create(a.worker, &params, &a.ep), UCS_ERR_INVALID_PARAM);
}

CASE(an_endpoint_tells_its_lanes)
{
    const char *transport = shares_memory() ? "posix" : "tcp";
    ucp_transport_entry_t lanes[8];
    ucp_ep_attr_t attr = {UCP_EP_ATTR_FIELD_TRANSPORTS, .transports = {lanes, 8, sizeof *lanes}};
    ucp_ep_evaluate_perf_attr_t small = {UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME, 0}, large = small;

    open_pair();
    OK(ucp_ep_flush(a.ep));
    OK(ucp_ep_query(a.ep, &attr));
    CHECK(attr.transports.num_entries >= 1 && !strcmp(lanes[0].transport_name, transport));
    CHECK(PRINTED(ucp_ep_print_info(a.ep, stream), transport));
    CHECK(PRINTED(ucp_worker_print_info(a.worker, stream), "connections: 1"));
    CHECK(PRINTED(ucp_mem_print_info("64K", a.context, stream), "65536 bytes"));
    attr.field_mask = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
    EQUAL(ucp_ep_query(a.ep, &attr), UCS_ERR_NOT_CONNECTED);

    OK(ucp_ep_evaluate_perf(a.ep, &(ucp_ep_evaluate_perf_param_t){1, 8}, &small));
    OK(ucp_ep_evaluate_perf(a.ep, &(ucp_ep_evaluate_perf_param_t){1, LARGE}, &large));
    CHECK(0 < small.estimated_time && small.estimated_time < large.estimated_time);
}

CASE(what_is_not_offered_says_so)
{
    ucp_request_param_t gpu = {UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = UCS_MEMORY_TYPE_ROCM};
    ucp_request_param_t strided = {UCP_OP_ATTR_FIELD_DATATYPE, .datatype = UCP_DATATYPE_STRIDED};
    unsigned count = 1;

    open_pair();
    EQUAL(finish(ucp_tag_send_nbx(a.ep, "x", 1, 0, &gpu)), UCS_ERR_UNSUPPORTED);
    EQUAL(finish(ucp_tag_recv_nbx(a.worker, &count, 1, 0, 0, &gpu)), UCS_ERR_UNSUPPORTED);
    EQUAL(finish(ucp_tag_send_nbx(a.ep, "x", 1, 0, &strided)), UCS_ERR_UNSUPPORTED);
}

CASE(statuses_have_the_words_of_ucx)
{
    CHECK(!strcmp(ucs_status_string(UCS_ERR_CONNECTION_RESET), "Connection reset by remote peer"));
    CHECK(!strcmp(ucs_status_string(UCS_ERR_CANCELED), "Request canceled"));
    CHECK(!strcmp(ucs_status_string(UCS_ERR_ENDPOINT_TIMEOUT), "Endpoint timeout"));
    CHECK(!strcmp(ucs_status_string(UCS_ERR_LAST), "Unknown error -100"));
}

CASE(names_are_kept_or_else_unique)
{
    ucp_context_attr_t contexts[2] = {{UCP_ATTR_FIELD_NAME}, {UCP_ATTR_FIELD_NAME}};
    ucp_worker_attr_t workers[2] = {{UCP_WORKER_ATTR_FIELD_NAME}, {UCP_WORKER_ATTR_FIELD_NAME}};
    ucp_ep_attr_t endpoints[2] = {{UCP_EP_ATTR_FIELD_NAME}, {UCP_EP_ATTR_FIELD_NAME}};

    open_pair();
    for (int i = 0; i < 2; i++) {
        OK(ucp_context_query((i ? a : b).context, &contexts[i]));
        OK(ucp_worker_query((i ? a : b).worker, &workers[i]));
        connect_to(&a, &b);
        OK(ucp_ep_query(a.ep, &endpoints[i]));
    }
    CHECK(strcmp(contexts[0].name, contexts[1].name) && strcmp(workers[0].name, workers[1].name));
    CHECK(strcmp(endpoints[0].name, endpoints[1].name));

    close_side(&a);
    open_side(&a, &(ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_NAME, .name = "reader\n\xe9"});
    CHECK(ucp_worker_query(a.worker, workers) == UCS_OK && !strcmp(workers->name, "reader\n\xe9"));
    CHECK(PRINTED(ucp_worker_print_info(a.worker, stream), "name: reader\\n"));
}
