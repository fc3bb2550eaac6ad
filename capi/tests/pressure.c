/* Programs that lean on a limit, under the default settings. They print what they measure. */
#include "harness.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define MIB (1L << 20)
#define WINDOW 1000

static const ucp_request_param_t now = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
static const ucp_request_param_t eager = {UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_EAGER};
static long handled, depth;

/* Under a tool such as valgrind the cases are cut short, and memory says nothing. */
static long sized(long full)
{
    return getenv("WRAP") ? full / 100 : full;
}

static double seconds(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* The most that the process, with both of its sides, has had in memory. */
static void check_peak(const char *what, long most)
{
    char line[128];
    long kib = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        sscanf(line, "VmHWM: %ld", &kib);
    fclose(status);
    printf("%s: a peak of %ld MiB\n", what, kib >> 10);
    fflush(stdout);
    CHECK(kib > 0 && (getenv("WRAP") || kib << 10 <= most));
}

static void handle(ucp_am_recv_callback_t callback)
{
    ucp_am_handler_param_t param = {UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .cb = callback};
    OK(ucp_worker_set_am_recv_handler(b.worker, &param));
}

/* Takes messages that are eager, and that start with their number. */
static ucs_status_t count(void *arg, const void *header, size_t header_length, void *data, size_t length,
                          const ucp_am_recv_param_t *param)
{
    (void)arg, (void)header, (void)header_length;
    CHECK(!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) && length >= sizeof(long));
    EQUAL(*(long *)data, handled++);
    return UCS_OK;
}

/* Sends numbered messages, with up to WINDOW open. It makes one call, and tells if it could post. */
static struct {
    long posted, numbers[WINDOW];
    void *requests[WINDOW];
} stream;

static int send_next(const char *tagged, size_t length)
{
    void **request = &stream.requests[stream.posted % WINDOW];
    long *number = &stream.numbers[stream.posted % WINDOW];
    if (*request && ucp_request_check_status(*request) == UCS_INPROGRESS)
        return ucp_worker_progress(a.worker), 0;
    OK(finish(*request));
    *number = stream.posted++;
    *request = tagged ? ucp_tag_send_nbx(a.ep, tagged, length, *number, &plain)
                      : ucp_am_send_nbx(a.ep, 0, NULL, 0, number, sizeof *number, &plain);
    return 1;
}

static void finish_stream(void)
{
    for (int i = 0; i < WINDOW; i++)
        OK(finish(stream.requests[i]));
}

static void receive(struct side *side, ucp_tag_t tag, const char *expected, size_t length, char *room)
{
    memset(room, 0, length);
    OK(finish(ucp_tag_recv_nbx(side->worker, room, length, tag, ALL_BITS, &plain)));
    CHECK(!memcmp(room, expected, length));
}

/* Each side makes blocking sends, and then blocking receives, at its own pace. */
static void swap(long total, size_t length, ucp_tag_t first_tag, const ucp_request_param_t *param)
{
    char *data = pattern(length, 1), *rooms[] = {pattern(length, 2), pattern(length, 2)};
    struct side *sides[] = {&a, &b};
    void *requests[2] = {NULL, NULL};
    long posted[2] = {0, 0};

    for (int i = 0; posted[0] <= 2 * total || posted[1] <= 2 * total; i = !i) {
        if (posted[i] > 2 * total)
            continue;
        if (UCS_PTR_IS_PTR(requests[i]) && ucp_request_check_status(requests[i]) == UCS_INPROGRESS) {
            step();
            continue;
        }
        OK(finish(requests[i]));
        CHECK(posted[i] <= total || !memcmp(rooms[i], data, length));
        memset(rooms[i], 0, 8);
        ucp_tag_t tag = first_tag + posted[i] % total;
        if (posted[i] < total)
            requests[i] = ucp_tag_send_nbx(sides[i]->ep, data, length, tag, param);
        else if (posted[i] < 2 * total)
            requests[i] = ucp_tag_recv_nbx(sides[i]->worker, rooms[i], length, tag, ALL_BITS, &plain);
        posted[i]++;
    }
}

CASE(short_blocking_sends_end_behind_many_long_ones)
{
    static void *sends[2][5000];
    char *data = pattern(65000, 1), *room = pattern(65000, 2);
    struct side *sides[] = {&a, &b};

    open_pair();
    for (long i = 0; i < 2 * sized(5000); i++)
        sends[i % 2][i / 2] = ucp_tag_send_nbx(sides[i % 2]->ep, data, 65000, 1, &plain);
    swap(1, 512, 2, &plain);
    for (long i = 0; i < 2 * sized(5000); i++)
        receive(sides[i % 2], 1, data, 65000, room);
    for (long i = 0; i < 2 * sized(5000); i++)
        OK(finish(sends[i % 2][i / 2]));
}

CASE(blocking_sends_of_400_mb_end_before_either_side_receives)
{
    open_pair();
    swap(sized(400000), 1000, 0, &plain);
}

/* This is MPI_Send in Open MPI, which UCX buffers up to 256 KiB. */
CASE(long_sends_that_ask_for_fast_completion_end_unreceived)
{
    const ucp_request_param_t fast = {.op_attr_mask = UCP_OP_ATTR_FLAG_FAST_CMPL};
    open_pair();
    swap(sized(200), 250000, 0, &fast);
}

CASE(an_eager_active_message_is_eager_at_200_mib_and_behind_a_backlog)
{
    static void *sends[40000];
    char *data = calloc(1, 200 * MIB), *room = pattern(8000, 2);

    open_pair();
    handle(count);
    OK(finish(ucp_am_send_nbx(a.ep, 0, NULL, 0, data, sized(200 * MIB), &eager)));
    UNTIL(handled == 1);
    *(long *)data = 1;
    for (long i = 0; i < sized(40000); i++)
        sends[i] = ucp_tag_send_nbx(a.ep, data, 8000, 1, &plain);
    OK(finish(ucp_am_send_nbx(a.ep, 0, NULL, 0, data, 1000, &eager)));
    UNTIL(handled == 2);
    for (long i = 0; i < sized(40000); i++)
        receive(&b, 1, data, 8000, room), OK(finish(sends[i]));
    free(data);
}

CASE(a_receiver_that_makes_progress_once_a_second_slows_its_sender)
{
    double longest = 0;
    open_pair();
    handle(count);
    OK(finish(ucp_ep_flush_nbx(a.ep, &plain)));
    for (int round = 0; round < 3; round++) {
        double end = seconds(CLOCK_MONOTONIC) + (getenv("WRAP") ? 0.1 : 1);
        while (seconds(CLOCK_MONOTONIC) < end)
            if (!send_next(NULL, 0))
                usleep(20);
        double start = seconds(CLOCK_MONOTONIC);
        ucp_worker_progress(b.worker);
        double took = seconds(CLOCK_MONOTONIC) - start;
        longest = took > longest ? took : longest;
    }
    printf("once a second: %ld messages, in progress calls of up to %.1f ms\n", handled, longest * 1e3);
    check_peak("once a second", 64 * MIB);
    UNTIL(handled == stream.posted);
    finish_stream();
}

CASE(a_receiver_that_posts_nothing_keeps_its_budget_under_a_flood)
{
    char *data = pattern(4096, 1), *room = pattern(4096, 2);
    open_pair();
    for (double idle_since = 0; stream.posted < sized(2048 * MIB / 4096); step()) {
        while (stream.posted < sized(2048 * MIB / 4096) && send_next(data, 4096))
            idle_since = 0;
        idle_since = idle_since ? idle_since : seconds(CLOCK_MONOTONIC);
        if (seconds(CLOCK_MONOTONIC) > idle_since + 0.5)
            break;
    }
    check_peak("a flood of 2 GiB", 320 * MIB);
    for (long i = 0; i < stream.posted; i++)
        receive(&b, i, data, 4096, room);
    finish_stream();
}

static ucs_status_t count_and_progress(void *arg, const void *header, size_t header_length, void *data,
                                       size_t length, const ucp_am_recv_param_t *param)
{
    long number = handled;
    count(arg, header, header_length, data, length, param);
    CHECK(++depth <= 5000);
    if (stream.posted < sized(300000))
        send_next(NULL, 0), send_next(NULL, 0);
    ucp_worker_progress(b.worker);
    depth--;
    EQUAL(*(long *)data, number);
    return UCS_OK;
}

CASE(a_handler_may_make_progress_under_a_flood)
{
    open_pair();
    handle(count_and_progress);
    while (stream.posted < sized(20000))
        if (!send_next(NULL, 0))
            step();
    UNTIL((stream.posted >= sized(300000) || (send_next(NULL, 0), 0)) && handled == stream.posted);
    check_peak("progress in a handler", 100 * MIB);
    finish_stream();
}

static ucs_status_t wait_for_the_last(void *arg, const void *header, size_t header_length, void *data,
                                      size_t length, const ucp_am_recv_param_t *param)
{
    count(arg, header, header_length, data, length, param);
    UNTIL(handled == 200);
    return UCS_OK;
}

CASE(handlers_may_all_wait_for_a_later_message)
{
    open_pair();
    handle(wait_for_the_last);
    while (stream.posted < 200)
        send_next(NULL, 0);
    UNTIL(handled == 200);
    finish_stream();
}

CASE(receives_are_cancelled_in_any_order)
{
    static void *receives[100000];
    long total = sized(100000);
    open_side(&a, NULL);
    double start = seconds(CLOCK_THREAD_CPUTIME_ID);
    for (long i = 0; i < total; i++) {
        long place = random() % (i + 1);
        receives[i] = receives[place];
        receives[place] = ucp_tag_recv_nbx(a.worker, NULL, 0, 1, ALL_BITS, &plain);
    }
    double posted = seconds(CLOCK_THREAD_CPUTIME_ID);
    for (long i = 0; i < total; i++) {
        ucp_request_cancel(a.worker, receives[i]);
        EQUAL(finish(receives[i]), UCS_ERR_CANCELED);
    }
    double end = seconds(CLOCK_THREAD_CPUTIME_ID);
    printf("cancelling %ld receives: %.3f s\n", total, end - posted);
    /* With a search for each, it would be hundreds of times. */
    CHECK(getenv("WRAP") || end - posted < 60 * (posted - start));
}

/* Tries an operation until it ends within its call. */
#define AT_ONCE(call)                                                                    \
    for (void *result; (result = (call)) != NULL; step())                                \
    EQUAL(UCS_PTR_STATUS(result), UCS_ERR_NO_RESOURCE)

static void each_immediate_operation(void)
{
    const ucp_request_param_t with_reply = {now.op_attr_mask | UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_REPLY};
    static long word, numbers[] = {0, 1};
    ucp_mem_map_params_t place = {UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, &word, sizeof word};
    ucp_mem_h memory;
    ucp_rkey_h key;
    void *packed;
    size_t length;
    char got[8];

    open_pair();
    handle(count);
    AT_ONCE(ucp_stream_send_nbx(a.ep, "stream", 7, &now));
    AT_ONCE(ucp_stream_recv_nbx(b.ep, got, sizeof got, &length, &now));
    CHECK(length == 7 && !strcmp(got, "stream"));
    /* More than any first window, with no progress call of the sender's own. */
    for (long i = 0; i < sized(100000); i++) {
        while (ucp_tag_send_nbx(a.ep, &i, sizeof i, 1, &now) != NULL)
            i ? (void)ucp_worker_progress(b.worker) : step();
        AT_ONCE(i % 1000 ? NULL : ucp_tag_recv_nbx(b.worker, got, sizeof got, 1, ALL_BITS, &now));
    }
    AT_ONCE(ucp_am_send_nbx(a.ep, 0, "header", 7, &numbers[0], sizeof(long), &now));
    AT_ONCE(ucp_am_send_nbx(a.ep, 0, NULL, 0, &numbers[1], sizeof(long), &with_reply));
    UNTIL(handled == 2);
    for (ucp_tag_recv_info_t info; ucp_tag_probe_nb(b.worker, 1, ALL_BITS, 0, &info);)
        AT_ONCE(ucp_tag_recv_nbx(b.worker, got, sizeof got, 1, ALL_BITS, &now));

    OK(ucp_mem_map(b.context, &place, &memory));
    OK(ucp_rkey_pack(b.context, memory, &packed, &length));
    OK(ucp_ep_rkey_unpack(a.ep, packed, &key));
    for (int i = 0; i < 2; i++) {
        AT_ONCE(ucp_put_nbx(a.ep, &numbers[i], sizeof(long), (uintptr_t)&word, key, &now));
        OK(ucp_worker_fence(a.worker));
    }
    OK(finish(ucp_ep_flush_nbx(a.ep, &plain)));
    EQUAL(word, 1);
    ucp_rkey_destroy(key);
    ucp_rkey_buffer_release(packed);
    OK(ucp_mem_unmap(b.context, memory));

    char *room = pattern(LARGE, 2);
    void *send = arrive(pattern(LARGE, 1), LARGE, 2);
    EQUAL(UCS_PTR_STATUS(ucp_tag_recv_nbx(b.worker, room, LARGE, 2, ALL_BITS, &now)), UCS_ERR_NO_RESOURCE);
    OK(finish(ucp_tag_recv_nbx(b.worker, room, LARGE, 2, ALL_BITS, &plain)));
    OK(finish(send));
}

CASE(forced_immediate_operations_succeed_in_time_and_give_no_request)
{
    each_immediate_operation();
}

CASE(forced_immediate_operations_succeed_where_membarrier_is_refused)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_membarrier, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, steps}));
    each_immediate_operation();
}
