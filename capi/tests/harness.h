/* Cases for the C library. Each runs in a process of its own, and drives both ends itself. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include <ucp/api/ucp.h>

#define CASE(name)                                                                            \
    static void name(void);                                                                   \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); }      \
    static void name(void)

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition, ""))
#define EQUAL(a, b) equal(__FILE__, __LINE__, #a " == " #b, (long long)(a), (long long)(b))
#define OK(call) EQUAL(call, UCS_OK)
/* The case's time limit ends it if the condition never holds. */
#define UNTIL(condition) while (!(condition)) step()

#define ALL_BITS (~(ucp_tag_t)0)
/* A length that no transport sends eagerly. */
#define LARGE (4u << 20)

/* A worker in a context of its own, and its endpoint to the other side. */
struct side {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h ep;
};

/* What callbacks and handlers have seen. */
struct seen {
    int calls;
    ucs_status_t status;
    ucp_tag_recv_info_t info;
};

/* The caller's bytes of each pooled request. */
struct own {
    int initialised;
    int mark;
};

extern struct side a, b;
extern const ucp_request_param_t plain;
extern int requests_made, requests_cleaned;

void add_case(const char *name, void (*run)(void));
__attribute__((noreturn)) void fail(const char *file, int line, const char *what, const char *more);
void equal(const char *file, int line, const char *what, long long left, long long right);

void open_side(struct side *side, const ucp_worker_params_t *params);
void close_side(struct side *side);
void connect_to(struct side *side, const struct side *peer);
/* Opens `a` and `b`, and connects each to the other. */
void open_pair(void);
/* Makes progress on the sides that are open. */
void step(void);
/* Makes progress until an operation ends, frees its request and gives its status. */
ucs_status_t finish(ucs_status_ptr_t request);
/* Sends a tagged message from `a`, and waits until `b` can see it. The send may be unfinished. */
ucs_status_ptr_t arrive(const void *data, size_t length, ucp_tag_t tag);

/* Options whose callback fills in `seen`. */
ucp_request_param_t on_send(struct seen *seen);
ucp_request_param_t on_tag(struct seen *seen);
ucp_request_param_t on_length(struct seen *seen);
void on_error(void *seen, ucp_ep_h ep, ucs_status_t status);

/* Bytes that depend on their offset and on `seed`. They are freed when the case ends. */
char *pattern(size_t length, int seed);
/* Has the contexts that are opened from now on log to a file, which ends with the case. */
void capture_log(void);
/* Whether the start of that file holds this text. */
int has_logged(const char *text);
/* Whether the transports under test can map a peer's memory. */
int shares_memory(void);
