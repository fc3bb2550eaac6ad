/* Buffers in each datatype. The generic one keeps its bytes inverted, and packs whole words where it can. */
#include "calls.h"

#define GUARD 16
#define BLANK 0xa5

int open_packers;

static void *start_pack(void *unused, const void *buffer, size_t count)
{
    open_packers++;
    return (void *)buffer;
}

static void *start_unpack(void *unused, void *buffer, size_t count)
{
    return start_pack(unused, buffer, count);
}

static size_t packed_size(void *buffer)
{
    return ((struct buffer *)buffer)->length;
}

static void invert(unsigned char *to, const unsigned char *from, size_t length)
{
    while (length--)
        *to++ = ~*from++;
}

static size_t pack(void *state, size_t offset, void *to, size_t room)
{
    struct buffer *buffer = state;
    size_t length = buffer->length - offset <= room ? buffer->length - offset : room < 8 ? room : room & ~7;
    invert(to, (unsigned char *)buffer->pieces[0].buffer + offset, length);
    return length;
}

static ucs_status_t unpack(void *state, size_t offset, const void *from, size_t length)
{
    struct buffer *buffer = state;
    if (offset + length > buffer->length)
        return UCS_ERR_MESSAGE_TRUNCATED;
    invert((unsigned char *)buffer->pieces[0].buffer + offset, from, length);
    return UCS_OK;
}

static void finish_packing(void *state)
{
    open_packers--;
}

static ucp_datatype_t generic(void)
{
    static ucp_datatype_t datatype;
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, finish_packing};
    if (!datatype)
        MUST(ucp_dt_create_generic(&ops, NULL, &datatype));
    return datatype;
}

void make_buffer(struct buffer *buffer, size_t length, unsigned layouts)
{
    *buffer = (struct buffer){.layout = one_in(3) ? BYTES : below(layouts), .length = length, .element = 1};
    buffer->piece_count = buffer->layout == IOV ? 1 + below(COUNT(buffer->pieces)) : 1;
    size_t misalignment = below(8), left = length;
    buffer->size = misalignment + length + GUARD * (buffer->piece_count + 1);
    buffer->memory = memset(malloc(buffer->size), BLANK, buffer->size);
    unsigned char *place = buffer->memory + misalignment + GUARD;
    for (size_t i = 0; i < buffer->piece_count; i++) {
        size_t piece = i + 1 == buffer->piece_count ? left : one_in(4) ? 0 : below(left + 1);
        buffer->pieces[i] = (ucp_dt_iov_t){place, piece};
        place += piece + GUARD;
        left -= piece;
    }
    if (buffer->layout == ELEMENTS)
        for (buffer->element = PICK(size_t, 2, 4, 8, 24); length % buffer->element;)
            buffer->element /= 2;
    buffer->start = buffer->pieces[0].buffer;
    buffer->count = length / buffer->element;
    buffer->datatype = ucp_dt_make_contig(buffer->element);
    if (buffer->layout == IOV)
        buffer->start = buffer->pieces, buffer->count = buffer->piece_count, buffer->datatype = ucp_dt_make_iov();
    if (buffer->layout == GENERIC)
        buffer->start = buffer, buffer->count = 1, buffer->datatype = generic();
}

/* Writes the bytes to the buffer's places within a copy of its memory. */
static void lay_out(const struct buffer *buffer, unsigned char *memory, const unsigned char *bytes, size_t length)
{
    for (const ucp_dt_iov_t *piece = buffer->pieces; length; piece++) {
        size_t count = piece->length < length ? piece->length : length;
        unsigned char *to = memory + ((unsigned char *)piece->buffer - buffer->memory);
        buffer->layout == GENERIC ? invert(to, bytes, count) : (void)memcpy(to, bytes, count);
        bytes += count;
        length -= count;
    }
}

void fill(struct buffer *buffer, const unsigned char *bytes, size_t length)
{
    lay_out(buffer, buffer->memory, bytes, length);
}

bool holds(const struct buffer *buffer, const unsigned char *bytes, size_t length)
{
    if (length > buffer->length)
        return false;
    unsigned char *model = memset(malloc(buffer->size), BLANK, buffer->size);
    lay_out(buffer, model, bytes, length);
    bool same = !memcmp(model, buffer->memory, buffer->size);
    free(model);
    return same;
}

bool guards_hold(const struct buffer *buffer)
{
    for (const ucp_dt_iov_t *piece = buffer->pieces; piece < buffer->pieces + buffer->piece_count; piece++)
        for (size_t i = 0; i < GUARD; i++)
            if (((unsigned char *)piece->buffer)[piece->length + i] != BLANK)
                return false;
    return true;
}
