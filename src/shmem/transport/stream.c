#include "shmem/transport/stream.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

enum {
    /* Batches that the link may have for one peer. While it has them, records pile up in the next
     * one; raising it sends more and shorter messages to a peer that is behind. */
    WINDOW = 4,
    /* Batches kept for reuse, since fresh pages are slow. */
    MAX_SPARES = 256,
    /* A record is not divided to fill less room than this. */
    MIN_PIECE = 1024
};

typedef struct mw_batch {
    struct mw_batch *next;
    void *send;
    size_t bytes;
    uint64_t flushes; /* Unless 0, this is no message but the flush of so many batches. */
    char data[MW_LINK_MESSAGE_BYTES];
} batch;

static batch *take_batch(mw_streams *streams)
{
    batch *b = streams->spares;
    if (b) {
        streams->spares = b->next;
        streams->spare_count--;
    } else if (!(b = malloc(sizeof *b))) {
        return NULL;
    }
    b->next = b->send = NULL;
    b->flushes = 0;
    return b;
}

static void return_batch(mw_streams *streams, batch *b)
{
    if (streams->spare_count == MAX_SPARES) {
        free(b);
        return;
    }
    b->next = streams->spares;
    streams->spares = b;
    streams->spare_count++;
}

static void free_batches(batch *b)
{
    for (batch *next = NULL; b; b = next) {
        next = b->next;
        free(b);
    }
}

mw_status mw_streams_open(mw_streams *streams, const char *interface)
{
    streams->to = calloc((size_t)streams->ranks, sizeof *streams->to);
    if (!streams->to)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for %d connections", streams->ranks);
    mw_link_setup setup = {streams->rank, streams->ranks, interface, mw_streams_receive, streams};
    return mw_link_open(&setup, &streams->link);
}

void mw_streams_close(mw_streams *streams, bool all_have_greeted)
{
    for (int rank = 0; streams->to && rank < streams->ranks; rank++)
        for (batch *b = streams->to[rank].first; b; b = b->next)
            if (b->send)
                mw_link_abandon(b->send);
    mw_link *link = streams->link;
    streams->link = NULL;
    mw_link_close(link, all_have_greeted);
    for (int rank = 0; streams->to && rank < streams->ranks; rank++) {
        mw_stream *s = &streams->to[rank];
        free_batches(s->first);
        free_batches(s->early);
        s->first = s->unsent = s->last = s->early = NULL;
    }
    free_batches(streams->spares);
    streams->spares = NULL;
}

static mw_status queue_batch(mw_streams *streams, int rank)
{
    mw_stream *s = &streams->to[rank];
    batch *b = take_batch(streams);
    if (!b)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for a message to rank %d", rank);
    *(s->first && s->last ? &s->last->next : &s->first) = b;
    s->last = b;
    s->unsent = s->unsent ? s->unsent : b;
    s->backlog++;
    return MW_OK;
}

mw_status mw_stream_append(mw_streams *streams, int rank, mw_record *record, const void *data,
                           bool divisible)
{
    mw_stream *s = &streams->to[rank];
    size_t least = divisible && record->bytes > MIN_PIECE ? MIN_PIECE : record->bytes;
    batch *b = s->unsent ? s->last : NULL;
    if (!b || b->flushes || sizeof b->data - b->bytes < sizeof *record + least) {
        MW_TRY(queue_batch(streams, rank));
        b = s->last;
        if (!b)
            __builtin_unreachable();
        mw_batch_header header = {streams->key, s->next_out++, streams->rank};
        memcpy(b->data, &header, sizeof header);
        b->bytes = sizeof header;
    }
    size_t room = sizeof b->data - b->bytes - sizeof *record;
    if (record->bytes > room)
        record->bytes = (uint32_t)room;
    memcpy(b->data + b->bytes, record, sizeof *record);
    if (record->bytes)
        memcpy(b->data + b->bytes + sizeof *record, data, record->bytes);
    b->bytes += sizeof *record + record->bytes;
    return MW_OK;
}

mw_status mw_stream_flush(mw_streams *streams, int rank)
{
    mw_stream *s = &streams->to[rank];
    if (s->flushing == s->next_out)
        return MW_OK;
    MW_TRY(queue_batch(streams, rank));
    s->flushing = s->next_out;
    s->last->flushes = s->next_out;
    return MW_OK;
}

bool mw_stream_push(mw_streams *streams, int rank, bool urgent)
{
    mw_stream *s = &streams->to[rank];
    s->urgent = s->unsent && (s->urgent || urgent);
    if (!mw_link_is_ready(streams->link, rank))
        return false;
    for (;;) {
        batch *b = s->first;
        if (s->sending && (!b->send || mw_link_finish(streams->link, rank, b->send))) {
            s->first = b->next;
            s->sending--;
            s->backlog--;
            if (b->flushes)
                s->flushed = b->flushes;
            return_batch(streams, b);
        } else if (s->unsent && s->sending < WINDOW && (s->urgent || s->unsent != s->last)) {
            b = s->unsent;
            s->unsent = b->next;
            s->urgent = s->urgent && s->unsent;
            s->sending++;
            b->send = b->flushes ? mw_link_flush(streams->link, rank)
                                 : mw_link_send(streams->link, rank, b->data, b->bytes);
        } else {
            return s->sending > 0;
        }
    }
}

static void deliver_all(mw_streams *streams, int source, const char *data, size_t bytes)
{
    streams->to[source].next_in++;
    for (size_t at = sizeof(mw_batch_header); at < bytes;) {
        mw_record record = {0};
        bool whole = bytes - at >= sizeof record;
        if (whole)
            memcpy(&record, data + at, sizeof record);
        at += sizeof record;
        whole = whole && record.bytes <= bytes - at;
        streams->deliver(streams->context, source, whole ? &record : NULL,
                         whole ? data + at : NULL);
        at += record.bytes;
    }
}

static mw_batch_header header_of(const char *data)
{
    mw_batch_header header;
    memcpy(&header, data, sizeof header);
    return header;
}

/* Unlinks the early batch whose turn has come, if there is one. */
static batch *take_due(mw_stream *s)
{
    for (batch **link = &s->early; *link; link = &(*link)->next) {
        batch *b = *link;
        if (header_of(b->data).sequence == s->next_in) {
            *link = b->next;
            return b;
        }
    }
    return NULL;
}

void mw_streams_receive(void *context, const char *data, size_t bytes)
{
    mw_streams *streams = context;
    if (!streams->link || bytes < sizeof(mw_batch_header) || bytes > MW_LINK_MESSAGE_BYTES)
        return;
    mw_batch_header header = header_of(data);
    if (header.key != streams->key || header.source < 0 || header.source >= streams->ranks)
        return;
    int source = (int)header.source;
    mw_stream *s = &streams->to[source];
    batch *b = NULL;
    if (header.sequence == s->next_in) {
        deliver_all(streams, source, data, bytes);
        while ((b = take_due(s))) {
            deliver_all(streams, source, b->data, b->bytes);
            return_batch(streams, b);
        }
    } else if (header.sequence > s->next_in && (b = take_batch(streams))) {
        memcpy(b->data, data, bytes);
        b->bytes = bytes;
        b->next = s->early;
        s->early = b;
    } else {
        streams->deliver(streams->context, source, NULL, NULL);
    }
}
