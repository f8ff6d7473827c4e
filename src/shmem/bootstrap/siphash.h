/* SipHash-2-4, the keyed hash with which ranks prove a secret without sending it. */
#ifndef MW_SHMEM_BOOTSTRAP_SIPHASH_H
#define MW_SHMEM_BOOTSTRAP_SIPHASH_H

#include <stddef.h>
#include <stdint.h>

typedef struct mw_key {
    uint64_t words[2];
} mw_key;

uint64_t mw_siphash(mw_key key, const void *data, size_t bytes);

/* A new key that tells nothing about `key`. Chained calls hash several values. */
mw_key mw_key_derive(mw_key key, const void *data, size_t bytes);
mw_key mw_key_derive_text(mw_key key, const char *text);

/* Takes the same time wherever they differ. */
static inline int mw_key_equal(mw_key a, mw_key b)
{
    return ((a.words[0] ^ b.words[0]) | (a.words[1] ^ b.words[1])) == 0;
}

#endif
