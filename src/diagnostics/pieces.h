/* Copies of rectangles of tensors, with their statistics. */
#ifndef MW_DIAGNOSTICS_PIECES_H
#define MW_DIAGNOSTICS_PIECES_H

#include "diagnostics/prepared.h"

/* How often one kind of value occurs, and its first place in the tensor. */
typedef struct mw_sighting {
    int64_t count, row, column;
} mw_sighting;

typedef struct mw_statistics {
    int64_t finite;
    double least, most, sum; /* Of the finite values. */
    mw_sighting nans, infinities;
    uint64_t checksum; /* See checksum.h. */
} mw_statistics;

typedef struct mw_piece {
    int32_t stage; /* -1 for an input of the launch. */
    int32_t run;   /* -1 if it spans groups. */
    int64_t tile;  /* -1 if it spans tiles. */
    int64_t whole; /* The same for all pieces of one tensor of one stage. */
    const char *name;
    bool is_output, is_auxiliary;
    mw_dtype dtype;
    mw_region region;
    mw_statistics statistics;
    bool is_stored;
    void *data; /* Dense, while the piece is stored and its file is unwritten. */
} mw_piece;

static inline int64_t mw_piece_bytes(const mw_piece *piece)
{
    return mw_times(mw_times(piece->region.rows, piece->region.columns),
                    (int64_t)mw_dtype_size(piece->dtype));
}

/* Reads the piece's region of `view` into its statistics, and into its data if it has any. With
 * `is_indirect`, `view` holds the addresses of the rows. */
mw_status mw_piece_fill(mw_workspace *workspace, mw_piece *piece, const mw_view *view,
                        bool is_indirect);

/* Puts an array of pieces into the order of stages and tasks. With `joins`, those of one whole and
 * one run become one, in which what no piece covers is zero. */
mw_status mw_pieces_arrange(mw_array *pieces, bool joins);

void mw_piece_drop_data(mw_piece *piece);

#endif
