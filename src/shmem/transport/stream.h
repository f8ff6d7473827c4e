/* An ordered stream of records to each peer, over a link.
 *
 * Records are copied into batches, and a batch is one message. So a sender may reuse its memory at
 * once, and many short puts cost one system call. One thread at a time may use the streams. */
#ifndef MW_SHMEM_TRANSPORT_STREAM_H
#define MW_SHMEM_TRANSPORT_STREAM_H

#include <stdatomic.h>
#include <stdint.h>

#include "shmem/transport/ucx.h"

typedef struct mw_batch_header {
    uint64_t key;
    uint64_t sequence;
    int64_t source;
} mw_batch_header;

/* `bytes` of data follow it. */
typedef struct mw_record {
    uint32_t kind;
    uint32_t bytes;
    int64_t offset;
    uint64_t value;
} mw_record;

typedef struct mw_stream {
    struct mw_batch *first; /* Those that the link has come first, and then `unsent`. */
    struct mw_batch *unsent;
    struct mw_batch *last;
    struct mw_batch *early; /* Received out of turn. */
    uint64_t next_out;
    uint64_t next_in;
    /* How many batches have a flush behind them, and one that has ended. Any thread may read these.
     */
    _Atomic uint64_t flushing;
    _Atomic uint64_t flushed;
    int sending;
    bool urgent;        /* The last batch is to go although it has room. */
    atomic_int backlog; /* Batches that have not left. Any thread may read it. */
} mw_stream;

typedef struct mw_streams {
    /* Set by the caller. */
    int rank;
    int ranks;
    uint64_t key;
    /* Gets each record in order, or a null one if a message from `source` is malformed or lost. */
    void (*deliver)(void *context, int source, const mw_record *record, const char *data);
    void *context;

    mw_link *link;
    mw_stream *to; /* By rank. */
    struct mw_batch *spares;
    int spare_count;
} mw_streams;

/* The streams must be closed after a failure too. Closing leaves `to` for the caller to free. */
mw_status mw_streams_open(mw_streams *streams, const char *interface);
void mw_streams_close(mw_streams *streams, bool all_have_greeted);

/* Queues a record. If it is `divisible`, its `bytes` are cut to what fits one batch. */
mw_status mw_stream_append(mw_streams *streams, int rank, mw_record *record, const void *data,
                           bool divisible);

/* Queues a flush of the link, unless one follows all records. */
mw_status mw_stream_flush(mw_streams *streams, int rank);

/* Sends the full batches, and if `urgent` all, as far as the link takes them now. Returns whether
 * some are left for later calls, after progress. */
bool mw_stream_push(mw_streams *streams, int rank, bool urgent);

/* What the link calls with each message, with the streams as its context. */
void mw_streams_receive(void *context, const char *data, size_t bytes);

#endif
