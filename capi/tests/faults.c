/* The faults of docs/faults.md that look different from C. */
#include "harness.h"

#include <arpa/inet.h>
#include <signal.h>
#include <sys/wait.h>

static void passes(void)
{
    char *data = pattern(LARGE, 1), *got = pattern(LARGE, 2);
    void *send = ucp_tag_send_nbx(a.ep, data, LARGE, 1, &plain);
    OK(finish(ucp_tag_recv_nbx(b.worker, got, LARGE, 1, ALL_BITS, &plain)));
    CHECK(finish(send) == UCS_OK && !memcmp(got, data, LARGE));
}

static ucs_status_t connect_with(ucp_ep_params_t params, unsigned char version_step)
{
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(b.worker, &address, &length));
    ((unsigned char *)address)[2] += version_step;
    params.field_mask |= UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    params.address = address;
    ucs_status_t status = ucp_ep_create(a.worker, &params, &a.ep);
    ((unsigned char *)address)[2] -= version_step;
    ucp_worker_release_address(b.worker, address);
    return status;
}

CASE(peer_error_handling_keeps_the_fastest_transport)
{
    ucp_transport_entry_t lanes[8];
    ucp_ep_attr_t attr = {UCP_EP_ATTR_FIELD_TRANSPORTS, .transports = {lanes, 8, sizeof *lanes}};

    setenv("UCX_TLS", "posix,tcp", 1);
    open_side(&a, NULL);
    open_side(&b, NULL);
    OK(connect_with((ucp_ep_params_t){UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, .err_mode = UCP_ERR_HANDLING_MODE_PEER}, 0));
    passes();
    CHECK(ucp_ep_query(a.ep, &attr) == UCS_OK && !strcmp(lanes[0].transport_name, "posix"));
}

CASE(the_failover_mode_is_accepted_and_no_later_one)
{
    open_side(&a, NULL);
    open_side(&b, NULL);
    ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, .err_mode = UCP_ERR_HANDLING_MODE_FAILOVER + 1};
    CHECK(connect_with(params, 0) == UCS_ERR_UNSUPPORTED);
    params.err_mode = UCP_ERR_HANDLING_MODE_FAILOVER;
    OK(connect_with(params, 0));
    passes();
}

CASE(an_address_of_another_version_is_refused_by_name)
{
    capture_log();
    open_side(&a, NULL);
    open_side(&b, NULL);
    EQUAL(connect_with((ucp_ep_params_t){0}, 1), UCS_ERR_UNSUPPORTED);
    CHECK(has_logged("wire version") && has_logged("and this process"));
}

/* MPICH makes endpoints to spawned ranks that it never uses, and those ranks may have ended by then. */
CASE(a_peer_that_has_left_before_wireup_is_news_only_to_an_operation)
{
    ucp_address_t *address;
    size_t length;

    capture_log();
    setenv("UCX_LOG_LEVEL", "info", 1);
    open_side(&a, NULL);
    open_side(&b, NULL);
    OK(ucp_worker_get_address(b.worker, &address, &length));
    void *kept = memcpy(malloc(length), address, length);
    ucp_worker_release_address(b.worker, address);
    close_side(&b);
    OK(ucp_ep_create(a.worker, &(ucp_ep_params_t){UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = kept}, &a.ep));
    free(kept);
    UNTIL(has_logged("no lane reaches"));
    CHECK(!has_logged("ERROR"));
    EQUAL(finish(ucp_tag_send_nbx(a.ep, "x", 1, 1, &plain)), UCS_ERR_UNREACHABLE);
    CHECK(has_logged("ERROR no lane reaches"));
}

/* Its client may post nothing but a receive, and would wait with no word of why. */
CASE(a_listener_that_cannot_be_reached_is_logged_at_once)
{
    int deaf = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr_in server = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
                              .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER, .sockaddr = {(void *)&server, sizeof server}};

    CHECK(!bind(deaf, (void *)&server, sizeof server) && !getsockname(deaf, (void *)&server, &(socklen_t){sizeof server}));
    capture_log();
    open_side(&a, NULL);
    OK(ucp_ep_create(a.worker, &params, &a.ep));
    UNTIL(has_logged("ERROR"));
    close(deaf);
}

CASE(a_forked_child_cleans_up_and_starts_anew)
{
    int status;

    open_pair();
    passes();
    pid_t child = fork();
    if (child == 0) {
        alarm(60);
        EQUAL(ucp_worker_progress(a.worker), 0);
        CHECK(finish(ucp_tag_send_nbx(a.ep, "x", 1, 1, &plain)) != UCS_OK);
        close_side(&a);
        close_side(&b);
        open_pair();
        passes();
        execlp("true", "true", NULL);
        _exit(1);
    }
    passes();
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    passes();
}

static void own_handler(int number) { _exit(number); }

CASE(the_programs_signal_handlers_are_left_alone)
{
    struct sigaction before[32], after;

    signal(SIGSEGV, own_handler);
    signal(SIGPIPE, SIG_DFL);
    for (int number = 1; number < 32; number++)
        CHECK(!sigaction(number, NULL, &before[number]));
    open_pair();
    passes();
    for (int number = 1; number < 32; number++)
        CHECK(!sigaction(number, NULL, &after) && after.sa_handler == before[number].sa_handler);
}

static void keep_endpoint(ucp_ep_h ep, void *place) { *(ucp_ep_h *)place = ep; }

CASE(a_listener_serves_ipv6_or_says_that_the_host_has_none)
{
    struct sockaddr_in6 address = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    ucp_listener_params_t listen = {UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER,
                                    {(struct sockaddr *)&address, sizeof address}, {keep_endpoint, &b.ep}};
    ucp_listener_attr_t server = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_ep_params_t dial = {UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
                            .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                            .sockaddr = {(struct sockaddr *)&server.sockaddr, sizeof address}};
    int has_ipv6 = !bind(socket(AF_INET6, SOCK_STREAM, 0), (struct sockaddr *)&address, sizeof address);
    ucp_listener_h listener;

    open_side(&a, NULL);
    open_side(&b, NULL);
    EQUAL(ucp_listener_create(b.worker, &listen, &listener) == UCS_OK, has_ipv6);
    if (has_ipv6) {
        CHECK(ucp_listener_query(listener, &server) == UCS_OK && server.sockaddr.ss_family == AF_INET6);
        OK(ucp_ep_create(a.worker, &dial, &a.ep));
        UNTIL(b.ep);
        passes();
        ucp_listener_destroy(listener);
    }
}
