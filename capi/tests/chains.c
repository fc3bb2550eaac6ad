/* Receives that are posted from the callbacks of earlier ones, while a million messages wait. */
#include "harness.h"

/* Valgrind takes a fiftieth, which still passes the limit on nesting many times. */
#define WAITING (getenv("WRAP") ? 20000u : 1000000u)

static unsigned posted, received, limit, word;
static void (*post_next)(void);

static void got(void *request, ucs_status_t status)
{
    OK(status);
    EQUAL(word, received++);
    if (posted < limit)
        posted++, post_next();
    if (request)
        ucp_request_free(request);
}

static void older_got_tag(void *request, ucs_status_t status, ucp_tag_recv_info_t *info) { (void)info, got(request, status); }
static void got_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *data) { (void)info, (void)data, got(request, status); }
static void older_got_bytes(void *request, ucs_status_t status, size_t length) { (void)length, got(request, status); }
static void got_bytes(void *request, ucs_status_t status, size_t length, void *data) { (void)length, (void)data, got(request, status); }

/* The usual way to treat a receive that has ended within its call. */
static void call_back_if_ended(ucs_status_ptr_t result)
{
    if (!UCS_PTR_IS_PTR(result))
        got(NULL, UCS_PTR_STATUS(result));
}

static void tag_with(uint32_t flags)
{
    ucp_request_param_t param = {UCP_OP_ATTR_FIELD_CALLBACK | flags, .cb.recv = got_tag};
    call_back_if_ended(ucp_tag_recv_nbx(b.worker, &word, sizeof word, 1, ALL_BITS, &param));
}

static void tag(void) { tag_with(0); }
static void tag_with_a_request(void) { tag_with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL); }

static void older_tag(void)
{
    ucp_tag_recv_nb(b.worker, &word, 1, ucp_dt_make_contig(sizeof word), 1, ALL_BITS, older_got_tag);
}

static void probed_tag(void)
{
    ucp_tag_message_h message = ucp_tag_probe_nb(b.worker, 1, ALL_BITS, 1, &(ucp_tag_recv_info_t){0});
    CHECK(message);
    ucp_tag_msg_recv_nb(b.worker, &word, 1, ucp_dt_make_contig(sizeof word), message, older_got_tag);
}

static void stream(void)
{
    ucp_request_param_t param = {UCP_OP_ATTR_FIELD_CALLBACK, .cb.recv_stream = got_bytes};
    call_back_if_ended(ucp_stream_recv_nbx(b.ep, &word, sizeof word, &(size_t){0}, &param));
}

static void older_stream(void)
{
    call_back_if_ended(ucp_stream_recv_nb(b.ep, &word, 1, ucp_dt_make_contig(sizeof word), older_got_bytes, &(size_t){0}, 0));
}

/* Receives the messages by each of the ways in turn. */
static void chain(void (*const ways[])(void), unsigned way_count)
{
    OK(finish(arrive("", 0, 2)));
    for (unsigned way = 0; way < way_count; way++) {
        post_next = ways[way];
        posted = received + 1;
        limit = WAITING / way_count * (way + 1);
        post_next();
        UNTIL(received == limit);
    }
    OK(finish(ucp_tag_recv_nbx(b.worker, NULL, 0, 2, ALL_BITS, &plain)));
}

CASE(a_chain_of_tag_receives_stays_off_the_stack)
{
    unsigned *numbers = (unsigned *)pattern(WAITING * sizeof *numbers, 0);
    open_pair();
    for (unsigned i = 0, count = WAITING; i < count; i++) {
        numbers[i] = i;
        void *send = ucp_tag_send_nbx(a.ep, &numbers[i], sizeof i, 1, &plain);
        if (i % 256 == 0)
            OK(finish(send));
        else if (UCS_PTR_IS_PTR(send))
            ucp_request_free(send);
    }
    chain((void (*[])(void)){tag, tag_with_a_request, older_tag, probed_tag}, 4);
}

CASE(a_chain_of_stream_receives_stays_off_the_stack)
{
    unsigned *numbers = (unsigned *)pattern(WAITING * sizeof *numbers, 0);
    open_pair();
    for (unsigned i = 0, count = WAITING; i < count; i++)
        numbers[i] = i;
    OK(finish(ucp_stream_send_nbx(a.ep, numbers, WAITING * sizeof *numbers, &plain)));
    chain((void (*[])(void)){stream, older_stream}, 2);
}
