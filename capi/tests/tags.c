/* Tag matching, and datatypes. */
#include "harness.h"

#include <pthread.h>
#include <sys/resource.h>

static const size_t sizes[] = {0, 1, 100, 5000, 70000, LARGE};
#define SIZES ucs_static_array_size(sizes)

CASE(messages_match_in_send_order_whatever_their_size)
{
    const ucp_tag_t high = 1ull << 63;
    char *data = pattern(LARGE, 1), *got = pattern(LARGE, 2);
    void *sends[SIZES];

    open_pair();
    for (size_t i = 0; i < SIZES; i++)
        sends[i] = ucp_tag_send_nbx(a.ep, data, sizes[SIZES - 1 - i], high | i, &plain);
    for (size_t i = 0; i < SIZES; i++) {
        struct seen seen = {0};
        ucp_request_param_t param = on_tag(&seen);
        param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        memset(got, 0, sizes[SIZES - 1 - i]);
        OK(finish(ucp_tag_recv_nbx(b.worker, got, LARGE, high, high, &param)));
        CHECK(seen.info.sender_tag == (high | i) && seen.info.length == sizes[SIZES - 1 - i]);
        CHECK(!memcmp(got, data, seen.info.length));
        OK(finish(sends[i]));
    }
}

CASE(a_probe_sees_the_whole_length_and_can_claim)
{
    char *data = pattern(LARGE, 1), *got = pattern(LARGE, 2);
    ucp_tag_recv_info_t info;

    open_pair();
    for (size_t i = 0; i < SIZES; i++) {
        void *send = arrive(data, sizes[i], 9);
        ucp_tag_message_h seen = ucp_tag_probe_nb(b.worker, 9, ALL_BITS, 0, &info);
        EQUAL(finish(ucp_tag_msg_recv_nbx(b.worker, got, LARGE, seen, &plain)), UCS_ERR_INVALID_PARAM);
        ucp_tag_message_h claimed = ucp_tag_probe_nb(b.worker, 9, ALL_BITS, 1, &info);
        CHECK(claimed && info.sender_tag == 9 && info.length == sizes[i]);
        CHECK(!ucp_tag_probe_nb(b.worker, 0, 0, 0, &info));
        OK(finish(ucp_tag_msg_recv_nb(b.worker, got, LARGE, ucp_dt_make_contig(1), claimed, NULL)));
        CHECK(finish(send) == UCS_OK && !memcmp(got, data, sizes[i]));
    }
}

CASE(truncation_tells_the_senders_length_and_the_sender_completes)
{
    char *data = pattern(LARGE, 1), got[11] = {0};

    open_pair();
    for (size_t i = 2; i < SIZES; i++) {
        struct seen seen = {0};
        ucp_request_param_t param = on_tag(&seen);
        void *receive = ucp_tag_recv_nbx(b.worker, got, 10, 0, 0, &param);
        OK(finish(ucp_tag_send_nbx(a.ep, data, sizes[i], 4, &plain)));
        EQUAL(finish(receive), UCS_ERR_MESSAGE_TRUNCATED);
        CHECK(seen.info.sender_tag == 4 && seen.info.length == sizes[i] && got[10] == 0);
    }
}

CASE(a_synchronous_send_waits_for_its_match_also_to_oneself)
{
    ucp_tag_recv_info_t info;
    char got;

    open_side(&a, NULL);
    connect_to(&a, &a);
    void *send = ucp_tag_send_sync_nb(a.ep, "s", 1, ucp_dt_make_contig(1), 1, NULL);
    UNTIL(ucp_tag_probe_nb(a.worker, 1, ALL_BITS, 0, &info));
    for (int i = 0; i < 50; i++)
        step();
    EQUAL(ucp_request_check_status(send), UCS_INPROGRESS);
    OK(finish(ucp_tag_recv_nbx(a.worker, &got, 1, 1, ALL_BITS, &plain)));
    CHECK(finish(send) == UCS_OK && got == 's');
}

CASE(lists_of_buffers_need_not_be_cut_alike)
{
    char *data = pattern(LARGE, 1), *got = pattern(LARGE, 2);
    ucp_request_param_t list = {UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_iov()};

    open_pair();
    for (size_t i = 2; i < SIZES; i++) {
        size_t size = sizes[i];
        ucp_dt_iov_t from[] = {{data, 7}, {NULL, 0}, {data + 7, size - 7}};
        ucp_dt_iov_t to[] = {{got, size / 2}, {got + size / 2, size - size / 2}};
        ucp_datatype_attr_t attr = {
            UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE | UCP_DATATYPE_ATTR_FIELD_BUFFER | UCP_DATATYPE_ATTR_FIELD_COUNT,
            .buffer = from, .count = 3};
        CHECK(ucp_dt_query(list.datatype, &attr) == UCS_OK && attr.packed_size == size);
        void *send = ucp_tag_send_nbx(a.ep, from, 3, 1, &list);
        OK(finish(ucp_tag_recv_nbx(b.worker, to, 2, 1, ALL_BITS, &list)));
        CHECK(finish(send) == UCS_OK && !memcmp(got, data, size));
    }
}

/* A generic datatype: every second byte of its buffer. */
struct walk {
    char *buffer;
    size_t count, offset;
};

static int started, finished;
static size_t pack_limit = 1000;
static ucs_status_t unpack_status;

static void *start_unpack(void *context, void *buffer, size_t count)
{
    struct walk *walk = malloc(sizeof *walk);
    CHECK(context == &started);
    *walk = (struct walk){buffer, count, 0};
    started++;
    return walk;
}

static void *start_pack(void *context, const void *buffer, size_t count)
{
    return start_unpack(context, (void *)buffer, count);
}

static size_t packed_size(void *walk) { return ((struct walk *)walk)->count; }

static size_t pack(void *state, size_t offset, void *to, size_t room)
{
    struct walk *walk = state;
    size_t length = room < pack_limit ? room : pack_limit;
    EQUAL(offset, walk->offset);
    for (size_t i = 0; i < length; i++)
        ((char *)to)[i] = walk->buffer[2 * walk->offset++];
    return length;
}

static ucs_status_t unpack(void *state, size_t offset, const void *from, size_t length)
{
    struct walk *walk = state;
    CHECK(offset == walk->offset && offset + length <= walk->count);
    for (size_t i = 0; i < length; i++)
        walk->buffer[2 * walk->offset++] = ((const char *)from)[i];
    return unpack_status;
}

static void end_walk(void *walk)
{
    free(walk);
    finished++;
}

static ucp_request_param_t generic(void)
{
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, end_walk};
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE};
    OK(ucp_dt_create_generic(&ops, &started, &param.datatype));
    explicit_bzero(&ops, sizeof ops);
    return param;
}

CASE(generic_datatypes_start_in_the_call_and_outlive_their_handle)
{
    char *data = pattern(2 * LARGE, 1), *got = pattern(2 * LARGE, 2);

    open_pair();
    for (size_t i = 0; i < SIZES; i++) {
        ucp_request_param_t param = generic();
        void *receive = ucp_tag_recv_nbx(b.worker, got, sizes[i], 1, ALL_BITS, &param);
        void *send = ucp_tag_send_nbx(a.ep, data, sizes[i], 1, &param);
        EQUAL(started, 2 * i + 2);
        ucp_dt_destroy(param.datatype);
        CHECK(finish(receive) == UCS_OK && finish(send) == UCS_OK && finished == started);
        for (size_t at = 0; at < 2 * sizes[i]; at++)
            EQUAL(got[at], (char)(data[at] + at % 2));
    }
    ucp_dt_destroy(ucp_dt_make_contig(8));
}

/* A generic datatype of `count` bytes that are stored nowhere, and that moves only in elements of 24 on its own thread. */
static pthread_t owner;

static size_t pack_elements(void *state, size_t offset, void *to, size_t room)
{
    struct walk *walk = state;
    CHECK(offset == walk->offset && pthread_equal(pthread_self(), owner));
    memset(to, 5, room / 24 * 24);
    walk->offset += room / 24 * 24;
    return room / 24 * 24;
}

static ucs_status_t unpack_elements(void *state, size_t offset, const void *from, size_t length)
{
    struct walk *walk = state;
    CHECK(offset == walk->offset && length % 24 == 0 && pthread_equal(pthread_self(), owner));
    EQUAL(((const char *)from)[length - 1], 5);
    walk->offset += length;
    return UCS_OK;
}

static long peak_mib(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss >> 10;
}

CASE(a_generic_datatype_streams_in_whole_elements_and_bounded_memory_while_its_receiver_is_away)
{
    enum { LENGTH = 24 * (3 << 20) };
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack_elements, unpack_elements, end_walk};
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE};
    OK(ucp_dt_create_generic(&ops, &started, &param.datatype));
    owner = pthread_self();
    open_pair();
    OK(finish(ucp_ep_flush_nbx(a.ep, &plain)));
    OK(finish(ucp_ep_flush_nbx(b.ep, &plain)));
    long before = peak_mib();
    for (int is_stream = 0; is_stream < 2; is_stream++) {
        size_t length;
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
        param.flags = is_stream ? UCP_STREAM_RECV_FLAG_WAITALL : 0;
        void *receive = is_stream ? ucp_stream_recv_nbx(b.ep, NULL, LENGTH, &length, &param)
                                  : ucp_tag_recv_nbx(b.worker, NULL, LENGTH, 1, ALL_BITS, &param);
        param.flags = 0;
        void *send = is_stream ? ucp_stream_send_nbx(a.ep, NULL, LENGTH, &param) : ucp_tag_send_nbx(a.ep, NULL, LENGTH, 1, &param);
        for (int round = 0; round < 3000; round++, usleep(100))
            while (ucp_worker_progress(a.worker)) {}
        CHECK(finish(receive) == UCS_OK && finish(send) == UCS_OK);
    }
    CHECK(peak_mib() - before <= 32);
    ucp_dt_destroy(param.datatype);
}

CASE(a_generic_receive_goes_on_after_a_close_has_unpacked_its_backlog)
{
    enum { LENGTH = 24 << 20 };
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack_elements, unpack_elements, end_walk};
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE};
    ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    size_t length;
    char byte;
    OK(ucp_dt_create_generic(&ops, &started, &param.datatype));
    owner = pthread_self();
    open_pair();
    OK(finish(ucp_ep_flush_nbx(b.ep, &plain)));
    void *unread = ucp_stream_recv_nbx(b.ep, &byte, 1, &length, &plain);
    void *receive = ucp_tag_recv_nbx(b.worker, NULL, LENGTH, 1, ALL_BITS, &param);
    void *send = ucp_tag_send_nbx(a.ep, NULL, LENGTH, 1, &param);
    for (int round = 0; round < 3000; round++, usleep(100))
        while (ucp_worker_progress(a.worker)) {}
    OK(finish(ucp_ep_close_nbx(b.ep, &force)));
    b.ep = NULL;
    EQUAL(finish(unread), UCS_ERR_CANCELED);
    CHECK(finish(receive) == UCS_OK && finish(send) == UCS_OK);
    ucp_dt_destroy(param.datatype);
}

CASE(generic_datatypes_finish_once_on_every_path)
{
    ucp_request_param_t param = generic();
    char *buffer = pattern(200, 1);

    open_pair();
    void *receive = ucp_tag_recv_nbx(b.worker, buffer, 100, 1, ALL_BITS, &param);
    ucp_request_cancel(b.worker, receive);
    CHECK(finish(receive) == UCS_ERR_CANCELED && finished == 1);

    OK(finish(arrive("too long", 8, 1)));
    EQUAL(finish(ucp_tag_recv_nbx(b.worker, buffer, 4, 1, ALL_BITS, &param)), UCS_ERR_MESSAGE_TRUNCATED);

    unpack_status = UCS_ERR_MESSAGE_TRUNCATED;
    OK(finish(arrive("fits", 4, 1)));
    EQUAL(finish(ucp_tag_recv_nbx(b.worker, buffer, 4, 1, ALL_BITS, &param)), UCS_ERR_MESSAGE_TRUNCATED);

    pack_limit = 0;
    EQUAL(finish(ucp_tag_send_nbx(a.ep, buffer, 100, 1, &param)), UCS_ERR_INVALID_PARAM);
    CHECK(started == 4 && finished == 4);
    ucp_dt_destroy(param.datatype);
}
