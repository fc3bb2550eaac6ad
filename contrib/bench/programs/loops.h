/* The loops of perftest's tag_lat and tag_bw, on the `link_t` of whichever library was included before. With
 * "/touched" after the test's name, the sender writes and the receiver reads every byte of every message. */

enum { WINDOW = 32, TOUCHED_BYTES = 4 << 20 };

static link_t peer;
static char *out, *in;

static inline void send_now(const void *data, size_t len)
{
    request_t request;
    post_send(&peer, &request, data, len);
    finish(&peer, &request);
}

static inline void receive_now(void *room, size_t len)
{
    request_t request;
    post_receive(&peer, &request, room, len);
    finish(&peer, &request);
}

static inline long share(long count)
{
    long ready = 0;
    rank ? receive_now(&count, sizeof count) : send_now(&count, sizeof count);
    rank ? send_now(&ready, sizeof ready) : receive_now(&ready, sizeof ready);
    return count;
}

static inline void write_payload(char *bytes, long number) { memset(bytes, (char)number, size); }

static inline void read_payload(const char *bytes, long number)
{
    MUST(!size || (bytes[0] == (char)number && !memcmp(bytes, bytes + 1, size - 1)));
}

static inline __attribute__((always_inline)) void ping_pong_loop(long count, int touches)
{
    for (long leg = 0; leg < 2 * count; leg++) {
        if (leg % 2 == rank) {
            if (touches)
                write_payload(out, leg);
            send_now(out, size);
        } else {
            receive_now(in, size);
            if (touches)
                read_payload(in, leg);
        }
    }
}

/* Touched messages in flight need a buffer each, so fewer large ones fly at once. A power of two. */
static inline long touched_window(void)
{
    long window = WINDOW;
    while (window > 2 && window * size > TOUCHED_BYTES)
        window /= 2;
    return window;
}

static inline __attribute__((always_inline)) void flood_loop(long count, int touches)
{
    request_t requests[WINDOW] = {0};
    const long window = touches ? touched_window() : WINDOW;
    char acknowledgement = 0;

    for (long number = 0; number < count + window; number++) {
        long slot = number & (window - 1);
        char *bytes = (rank ? in : out) + (touches ? slot * size : 0);
        finish(&peer, &requests[slot]);
        if (touches && rank && number >= window)
            read_payload(bytes, number - window);
        if (number >= count)
            continue;
        if (touches && !rank)
            write_payload(bytes, number);
        rank ? post_receive(&peer, &requests[slot], bytes, size) : post_send(&peer, &requests[slot], bytes, size);
    }
    rank ? send_now(&acknowledgement, 1) : receive_now(&acknowledgement, 1);
}

static inline void ping_pong(long count) { ping_pong_loop(count, 0); }
static inline void touched_ping_pong(long count) { ping_pong_loop(count, 1); }
static inline void flood(long count) { flood_loop(count, 0); }
static inline void touched_flood(long count) { flood_loop(count, 1); }

/* The seconds for one message of `test`. */
static inline double measure_messages(void)
{
    int touches = !!strstr(test, "/touched");
    if (!strncmp(test, "tag_lat", 7)) {
        out = buffer(size), in = buffer(size);
        return measure(touches ? touched_ping_pong : ping_pong, share) / 2;
    }
    MUST(!strncmp(test, "tag_bw", 6));
    out = in = buffer(touches ? touched_window() * size : size);
    return measure(touches ? touched_flood : flood, share);
}
