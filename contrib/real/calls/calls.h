/* Seeded random UCP calls, and a transcript of what the API defines about their outcome.
 *
 * One thread drives all workers. No random draw depends on timing or on the library, so a seed makes the same calls
 * everywhere. A transcript line with "!" names a broken rule; any other is to be compared between libraries. */
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <ucp/api/ucp.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define PICK(type, ...) ((type[]){__VA_ARGS__}[below(COUNT(((type[]){__VA_ARGS__})))])
#define MUST(call) must(#call, call)
/* Makes progress until the condition holds. The first may sleep on the workers' descriptors meanwhile. */
#define UNTIL(condition) WAIT(condition, true)
#define SPIN_UNTIL(condition) WAIT(condition, false)
#define WAIT(condition, may_sleep) \
    for (struct wait wait = {.what = #condition, .sleeps = may_sleep}; !(condition);) go_on(&wait)

/* main.c */

/* The library is rucx. It is held to rules that UCX breaks, and given calls that UCX does not survive. */
extern bool strict;
#define NOISE (4u << 20)
/* Every payload is a piece of this. */
extern unsigned char noise[NOISE];

size_t below(size_t limit);
/* Draws in between leave no trace on later ones, so their number may depend on timing. */
void branch_off(void), rejoin(void);
bool one_in(size_t times);
/* A payload's length, often near a power of two, where protocols change. */
size_t some_length(void);
const unsigned char *some_noise(size_t length);
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);
void must(const char *what, ucs_status_t status);

/* world.c */

#define CELLS 4
#define CELL (72u << 10)

/* Memory that peers reach, and what it must hold once they have flushed. */
struct region {
    ucp_mem_h memh;
    unsigned char *bytes, *model;
    void *key;
    /* Who has unflushed operations on each cell. */
    struct end *users[CELLS];
};

struct side {
    char name;
    ucp_worker_h worker;
    ucs_thread_mode_t mode;
    size_t am_alignment;
    struct region regions[2];
    /* Matching is defined only among the messages of one endpoint, so each round has one send the tags. */
    struct end *tag_source;
};

/* An endpoint. One that leads back to itself is its own peer. */
struct end {
    char name[8];
    struct side *side;
    struct end *peer;
    ucp_ep_h ep;
    ucp_rkey_h keys[2];
    bool introduced, handles_errors;
    int errors;
    ucs_status_t error;
    /* The latest active message that it sent, and the latest receive from its stream. */
    struct op *last_am, *last_read;
    /* Places in `noise`, of the stream that arrives here. */
    size_t written, read;
};

struct wait {
    const char *what;
    bool sleeps;
    unsigned idle;
    time_t since;
};

extern ucp_context_h context;
extern size_t request_size;
extern struct side sides[3];
extern size_t side_count;

void open_world(void);
void close_world(void);
unsigned progress(struct side *side);
void go_on(struct wait *wait);

/* link.c */

extern struct end *ends[16];
extern size_t end_count;

struct end *some_end(void);
void open_link(void);
/* With `last`, it may leave messages behind that nobody receives. */
void close_link(bool last);

/* buffer.c */

/* Bytes in one of the datatypes, with guards around them. */
struct buffer {
    enum { BYTES, ELEMENTS, IOV, GENERIC } layout;
    size_t length, element, count, size;
    unsigned char *memory;
    ucp_dt_iov_t pieces[6];
    size_t piece_count;
    void *start;
    ucp_datatype_t datatype;
};

extern int open_packers;

/* `layouts` is how many of the layouts, from the first, it may choose among. */
void make_buffer(struct buffer *buffer, size_t length, unsigned layouts);
void fill(struct buffer *buffer, const unsigned char *bytes, size_t length);
/* Whether it starts with these bytes, and is untouched after them. */
bool holds(const struct buffer *buffer, const unsigned char *bytes, size_t length);
bool guards_hold(const struct buffer *buffer);

/* op.c */

enum style {
    CALLBACK = 1 << 0,
    OWN_REQUEST = 1 << 1,
    NO_IMM = 1 << 2,
    FORCE_IMM = 1 << 3,
    HINTS = 1 << 4,
    MEMH = 1 << 5,
    /* The call of ucp_compat.h. */
    OLDER = 1 << 6,
    FREE_IN_CALLBACK = 1 << 7,
    FREE_EARLY = 1 << 8,
    RELEASE_EARLY = 1 << 9,
    ANY_STYLE = (1 << 10) - 1,
    LET_GO = FREE_EARLY | RELEASE_EARLY,
    /* Allows OLDER together with OWN_REQUEST. */
    OLDER_REQUEST = 1 << 10,
};

struct op;
typedef ucs_status_ptr_t call_t(struct op *op, ucp_request_param_t *param);

struct op {
    char name[128], remark[64];
    enum kind { PLAIN, SENDS, GETS, TAG_RECEIVE, BYTES_RECEIVE } kind;
    struct side *side;
    struct end *end;
    call_t *call;
    /* Run as it ends, and after each progress call until then. */
    void (*ended)(struct op *op), (*tick)(struct op *op);
    unsigned style, hints, flags;
    /* Styles that UCX gets wrong for this operation, and is spared. */
    unsigned spared;
    /* With FORCE_IMM, rucx must let it succeed in time. Otherwise the second try goes without. */
    bool insists;
    /* It has no line, since its outcome depends on timing. */
    bool silent;
    struct buffer buffer;
    /* What it sends, or must receive. */
    const unsigned char *bytes;
    size_t length;
    /* The arguments and state of one kind of operation. */
    void *more;

    void *request, *storage;
    ucp_mem_h memh;
    bool done;
    int callbacks;
    ucs_status_t status;
    ucp_tag_recv_info_t info;
};

/* Makes an operation of this round, with a style from `styles` and `more` zeroed bytes. */
struct op *new_op(struct end *end, enum kind kind, call_t *call, unsigned styles, size_t more);
/* Gives it a buffer of `room` bytes, which for a send holds `bytes`. */
void give_buffer(struct op *op, const unsigned char *bytes, size_t room, unsigned layouts);
__attribute__((format(printf, 2, 3))) void name(struct op *op, const char *format, ...);
void post(struct op *op);
void finish(struct op *op, ucs_status_t status);
void expect(bool holds, const struct op *op, const char *rule);
/* Looks at the open requests. */
void reap(void);
/* Waits for all operations, and writes their lines. */
void settle(void);
void name_unfinished(void);
void older_sent(void *request, ucs_status_t status);
void older_got_tag(void *request, ucs_status_t status, ucp_tag_recv_info_t *info);
void older_got_bytes(void *request, ucs_status_t status, size_t length);

/* The features. A step makes a few calls, and a drain those that let every operation end. */

void tag_step(void), tag_drain(void);
/* Sends a short message whose receive is posted, or one that must wait for a receive that never comes. */
void tag_exchange(struct end *from);
struct op *tag_abandon(struct end *from);
void am_step(void);
void stream_step(void), stream_drain(void);
/* Posts a receive for bytes that never come. */
struct op *stream_starve(struct end *end);
void rma_step(void), rma_drain(void), rma_blocking(void);
void fact_step(void);
