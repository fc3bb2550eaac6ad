/* The context, its workers and their memory, and waiting for them. */
#include "calls.h"

#include <poll.h>
#include <time.h>
#include <unistd.h>

/* Seconds that one wait may take. */
#define PATIENCE 15

ucp_context_h context;
size_t request_size;
struct side sides[3];
size_t side_count;
static bool sleepy;

static void check_library(void)
{
    char *text;
    size_t length;
    FILE *stream = open_memstream(&text, &length);
    ucp_context_print_info(context, stream);
    fclose(stream);
    must("loading the library that was named", !!strstr(text, "(rucx ") == strict ? UCS_OK : UCS_ERR_NO_ELEM);
    free(text);
}

static void open_region(struct region *region, bool allocated)
{
    size_t size = CELLS * CELL, key_size;
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = allocated ? NULL : malloc(size),
        .length = size,
        .flags = (allocated ? UCP_MEM_MAP_ALLOCATE : 0) | PICK(unsigned, 0, UCP_MEM_MAP_NONBLOCK),
    };
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    MUST(ucp_mem_map(context, &params, &region->memh));
    MUST(ucp_mem_query(region->memh, &attr));
    MUST(ucp_rkey_pack(context, region->memh, &region->key, &key_size));
    region->bytes = allocated ? attr.address : params.address;
    region->model = memcpy(malloc(size), some_noise(size), size);
    memcpy(region->bytes, region->model, size);
}

void open_world(void)
{
    sleepy = one_in(3);
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | UCP_FEATURE_STREAM |
                    UCP_FEATURE_AM | (sleepy ? UCP_FEATURE_WAKEUP : 0),
        .request_size = PICK(size_t, 0, 8, 200),
        .mt_workers_shared = 1,
    };
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    MUST(ucp_init(&params, NULL, &context));
    check_library();
    MUST(ucp_context_query(context, &attr));
    request_size = attr.request_size;
    side_count = PICK(size_t, 2, 2, 2, 3);
    for (size_t i = 0; i < side_count; i++) {
        struct side *side = &sides[i];
        ucp_worker_params_t worker = {
            .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT |
                          UCP_WORKER_PARAM_FIELD_CLIENT_ID,
            .thread_mode = side->mode = below(UCS_THREAD_MODE_LAST),
            .am_alignment = side->am_alignment = PICK(size_t, 1, 1, 8, 64),
            .client_id = side->name = 'A' + i,
        };
        MUST(ucp_worker_create(context, &worker, &side->worker));
        open_region(&side->regions[0], false);
        open_region(&side->regions[1], true);
    }
}

void close_world(void)
{
    for (struct side *side = sides; side < sides + side_count; side++) {
        ucp_worker_destroy(side->worker);
        for (size_t i = 0; i < COUNT(side->regions); i++) {
            ucp_rkey_buffer_release(side->regions[i].key);
            MUST(ucp_mem_unmap(context, side->regions[i].memh));
        }
    }
    ucp_cleanup(context);
    if (strict && open_packers)
        say("! %d generic buffers were started and not finished", open_packers);
}

unsigned progress(struct side *side)
{
    unsigned count = ucp_worker_progress(side->worker);
    reap();
    return count;
}

/* UCX has work that wakes nobody, so only rucx is left to sleep until its patience ends. */
static void sleep_until_woken(void)
{
    struct pollfd descriptors[COUNT(sides)];
    for (size_t i = 0; i < side_count; i++) {
        ucs_status_t status = ucp_worker_arm(sides[i].worker);
        if (status == UCS_ERR_BUSY)
            return;
        must("ucp_worker_arm", status);
        descriptors[i].events = POLLIN;
        MUST(ucp_worker_get_efd(sides[i].worker, &descriptors[i].fd));
    }
    poll(descriptors, side_count, strict ? 1000 * (PATIENCE + 1) : 1);
}

void go_on(struct wait *wait)
{
    /* The condition has been tested since the last progress call. */
    if (wait->idle > 3 && sleepy && wait->sleeps)
        sleep_until_woken();
    else if (wait->idle > 20)
        usleep(50);
    wait->since = wait->since ?: time(NULL);
    if (time(NULL) - wait->since > PATIENCE) {
        name_unfinished();
        must(wait->what, UCS_ERR_TIMED_OUT);
    }
    unsigned count = 0;
    for (size_t i = 0; i < side_count; i++)
        count += progress(&sides[i]);
    wait->idle = count ? 0 : wait->idle + 1;
}
